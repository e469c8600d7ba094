"""Compile every kernel configuration for one architecture, and print what came out as JSON.

    SIMULATE=sm_90 python -m tests.ops.compile_report

The calls go through the launchers, so the kernels are specialised exactly as on a GPU.
"""

import json
import re
from itertools import product

import torch

import prefer_kernels.gpu as kernels
from prefer_kernels.gpu import channels, groups, images, logits, moments, topk
from prefer_kernels.weights import Weights
from tests import simulator
from tests.simulator.driver import resources

HALF, BRAIN, SINGLE, BYTE = torch.float16, torch.bfloat16, torch.float32, torch.int8
MILLION = 1_000_000
FUNCTIONS = (
    images.prepare_kernel,
    topk.small_kernel,
    topk.scan_kernel,
    topk.finish_kernel,
    logits.logits_kernel,
    groups.cells_kernel,
    groups.join_kernel,
    groups.rank_kernel,
    moments.scores_kernel,
    moments.ensemble_kernel,
    channels.select_kernel,
)
# One kind of weights for each table of tiles.
KINDS = [
    {},
    {"stored": BYTE},
    {"masked": True},
    {"stored": SINGLE},
    {"width": 515},
    {"slots": 51},
    {"slots": 51, "stored": SINGLE},
]


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def operands(batch, classes, width=512, stored=HALF, image=SINGLE, slots=0, masked=False):
    shape = (slots, classes) if slots else (classes, width)
    return empty(batch, width, dtype=image), Weights(
        empty(*shape, dtype=stored),
        empty(*shape, dtype=torch.int16) if slots else None,
        empty(classes, dtype=SINGLE) if stored == BYTE else None,
        empty(classes, width, dtype=torch.bool) if masked else None,
    )


def run_topk(batch, classes, k=5, centre=None, bias=None, **kind):
    kernels.masked_topk(*operands(batch, classes, **kind), k, 100.0, centre, bias)


def run_scoring():
    for kind in KINDS:
        for batch in (1, 8, 16, 64, 256):
            run_topk(batch, MILLION, **kind)
            kernels.masked_logits(*operands(batch, 1000, **kind), SINGLE)
        for batch in (1, 256):
            run_topk(batch, 600, **kind)  # the logits are kept
        run_topk(4096, 100_000, **kind)  # smaller groups
        run_topk(16, 345, **kind)
    for batch, stored in product((1, 64, 256), (HALF, BRAIN)):
        run_topk(batch, 100_001, width=768, stored=stored, image=stored)
    for classes, k in [(1, 1), (7, 5), (128, 16), (200, 5)]:
        run_topk(1, classes, k)
    for k in (16, 32, 64, 100):
        run_topk(256, 21_841, k)
    for batch in (1, 256):
        run_topk(batch, MILLION, 100)
    centre = empty(512, dtype=SINGLE)
    for classes, kind in product((345, MILLION), ({}, {"slots": 51, "bias": -10.0})):
        run_topk(16, classes, centre=centre, **kind)
    run_topk(16, 100_001, slots=7, stored=BYTE, masked=True)


def run_groups():
    for batch, cell, kind in [(1, 32, {}), (256, 32, {}), (256, 1, {}), (1, 32, {"slots": 51})]:
        slots = empty(MILLION // cell, cell, dtype=torch.int32)
        groups = slots, [empty(10_001, dtype=torch.int32)]
        sums = kernels.group_logits(*operands(batch, MILLION, **kind), *groups, 100.0, None, 0.0)
    for k in (5, 100):
        kernels.rank_groups(*sums, k, False)


def run_selection():
    for width, dtype in [(512, HALF), (768, SINGLE), (1280, BRAIN), (77, HALF)]:
        text, domains = empty(9, width, dtype=dtype), empty(9, 30, width, dtype=dtype)
        kernels.select_by_scores(text, domains, "combined", None)
        kernels.select_by_errors(text, domains)
    text, domains = empty(1, 512, dtype=SINGLE), empty(1, 1, 512, dtype=SINGLE)
    for score in ("combined", "similarity", "variance"):
        kernels.scores(text, domains, score)
    for with_errors in (False, True):
        kernels.ensemble(text, domains, with_errors)
    budgets = empty(1, dtype=torch.int64)
    for centre, budget in [
        (text[0], None),
        (text[0], 1),
        (text[0], budgets),
        (None, None),
        (None, budgets),
    ]:
        kernels.select(text, text, centre, budget, SINGLE)


def describe(kernel):
    ptx, ir = kernel.asm["ptx"], kernel.asm["ttgir"]
    registers, stack = resources(kernel)
    names = kernel.src.fn.arg_names
    constants = {names[path[0]]: value for path, value in kernel.src.constants.items()}
    return {
        "name": kernel.name,
        "types": {name: kind for name, kind in kernel.src.signature.items() if "*" in kind},
        "constants": constants,
        "warps": kernel.metadata.num_warps,
        "stages": kernel.metadata.num_stages,
        "registers": registers,
        "stack": stack,
        "shared": kernel.metadata.shared,
        "mma": "mma.sync" in ptx,
        "wgmma": "wgmma.mma_async" in ptx,
        "pipelined": "async_copy_global_to_local" in ir,
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def compiles_for_new_batch_sizes(driver):
    """The kernels that batches of 1 to 1,000 need between them."""
    driver.launches.clear()
    for batch in range(1, 1001):
        run_topk(batch, MILLION)
    return len({launch.ptx for launch in driver.launches})


def main():
    driver = simulator.install()
    driver.execute = lambda launch: None  # meta tensors have no memory to run on
    run_scoring()
    run_groups()
    run_selection()
    caches = [cache[0] for function in FUNCTIONS for cache in function.device_caches.values()]
    compiled = {kernel.hash: kernel for cache in caches for kernel in cache.values()}
    report = {
        "kernels": list(map(describe, compiled.values())),
        "batch_compiles": compiles_for_new_batch_sizes(driver),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
