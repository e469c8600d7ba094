"""Plan and launch the top-k kernels."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from prefer_kernels.gpu import tiles
from prefer_kernels.gpu.images import SHORT_BATCH, Images, prepare
from prefer_kernels.gpu.launch import Launch
from prefer_kernels.gpu.ordering import FEW
from prefer_kernels.gpu.topk_finish import finish_kernel
from prefer_kernels.gpu.topk_scan import scan_kernel
from prefer_kernels.gpu.topk_small import small_kernel
from prefer_kernels.weights import ScreenCache, Weights

MAX_K = 128
SMALL_CLASSES = 512
WORKSPACE_BYTES = 256 << 20
# From here on the logits are never written, whatever k is.
NEVER_STORE_CLASSES = 1 << 16


class OnePass(NamedTuple):
    launch: Launch
    block_m: int
    classes: int


class TwoPasses(NamedTuple):
    scan: Launch
    finish: Launch
    block_m: int
    classes: int
    chunk: int  # images that share the workspace at a time
    class_tiles: int
    sections: tuple[int, int, int, int]  # where logits, peaks and totals start; the row's size


def masked_topk(
    images: Tensor,
    weights: Weights,
    k: int,
    scale: float,
    centre: Tensor | None = None,
    bias: float | None = None,
    cache: ScreenCache | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plan = plan_topk(tiles.describe(images, weights), k)
    batch = images.shape[0]
    logits = images.new_empty((batch, k), dtype=torch.float32)
    indices = torch.empty_like(logits, dtype=torch.int64)
    outputs = (indices, logits, torch.empty_like(logits), logits.new_empty(batch))
    if isinstance(plan, OnePass):
        tensors = (images, *weights, centre, *outputs)
        plan.launch(-(-batch // plan.block_m), tensors, batch, plan.classes, k, scale, bias)
        return outputs

    def two_passes(images: Images, centre_logits: Tensor | None, *outputs: Tensor) -> None:
        batch = images.rows.shape[0]
        plan.scan(
            -(-batch // plan.block_m) * plan.class_tiles,
            (images.panels, *weights, workspace),
            *(batch, plan.classes, *plan.sections, scale),
        )
        plan.finish(
            batch,
            (images.rows, *weights, workspace, centre_logits, *outputs),
            *(plan.classes, k, *plan.sections, scale, bias),
        )

    centre_logits = None if centre is None else logits.new_empty(batch)
    prepared = prepare(images, weights, plan.block_m, centre, centre_logits)
    workspace = logits.new_empty(min(batch, plan.chunk) * plan.sections[-1])
    if batch <= plan.chunk:
        two_passes(prepared, centre_logits, *outputs)
        return outputs
    for start in range(0, batch, plan.chunk):
        chunk = slice(start, start + plan.chunk)
        two_passes(
            Images(*(tensor[chunk] for tensor in prepared)),
            None if centre_logits is None else centre_logits[chunk],
            *(tensor[chunk] for tensor in outputs),
        )
    return outputs


@lru_cache(1024)
def plan_topk(description: tuple[Any, ...], k: int) -> OnePass | TwoPasses:
    problem = tiles.Problem(*description)
    places = max(8, next_power_of_2(k))
    if problem.classes > SMALL_CLASSES or places > FEW.value:
        return _plan_two_passes(problem, k, places)
    tile = tiles.wide_tile(problem, max(64, next_power_of_2(problem.classes)), many_programs=False)
    return OnePass(tile.launch(small_kernel, problem, K=places), tile.block_m, problem.classes)


def _plan_two_passes(problem: tiles.Problem, k: int, places: int) -> TwoPasses:
    batch, classes = problem.batch, problem.classes
    # Scoring the k best groups again costs a read of their weights for every image. Where that
    # is more than an image's logits, it is cheaper to keep those.
    store_logits = classes < NEVER_STORE_CLASSES and 4 * classes < 16 * k * problem.class_bytes
    store_logits |= classes <= SMALL_CLASSES
    # Smaller groups halve that read but double the maxima, so the batch goes in two halves.
    halved = not store_logits and batch >= 1024 and classes < 1 << 19
    group = 16 if store_logits or halved else 32

    tile = tiles.streaming_tile(problem, writes_logits=store_logits)
    class_tiles = cdiv(classes, tile.block_n)
    logits_at = _padded(class_tiles * tile.block_n // group)
    peaks_at = logits_at + (class_tiles * tile.block_n if store_logits else 0)
    totals_at = peaks_at + _padded(class_tiles)
    row_size = totals_at + _padded(class_tiles)
    chunks = max(cdiv(batch * row_size * 4, WORKSPACE_BYTES), 2 if halved else 1)
    shared = {"GROUP": group, "STORE_LOGITS": store_logits}
    candidates = tiles.wide_tile(problem, 8 * group, many_programs=batch > SHORT_BATCH)
    return TwoPasses(
        scan=tile.launch(scan_kernel, problem, **shared),
        finish=candidates.launch(
            finish_kernel, problem, SCAN_BLOCK_N=tile.block_n, K=places, **shared
        ),
        block_m=tile.block_m,
        classes=classes,
        chunk=cdiv(cdiv(batch, chunks), tile.block_m) * tile.block_m,
        class_tiles=class_tiles,
        sections=(logits_at, peaks_at, totals_at, row_size),
    )


def _padded(count: int) -> int:
    """Triton compiles again when an argument stops being a multiple of 16, so these never do."""
    return cdiv(count, 16) * 16
