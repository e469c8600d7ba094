"""What the real compiler makes of the kernels for an A100 and an H100. Needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).resolve().parents[2]
# Of one processor. The system keeps 1 KiB of it for each program.
SHARED_BYTES = {80: 164 * 1024, 90: 228 * 1024}


@pytest.fixture(scope="module", params=[80, 90], ids=["sm_80", "sm_90"])
def report(request):
    """Loading refuses a kernel with too much shared memory, so the report would not be made."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    paths = [str(ROOT / "kernels"), os.environ.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "tests.ops.compile_report", str(request.param)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return {"capability": request.param, **json.loads(done.stdout.splitlines()[-1])}


def dense_products(report):
    found = [
        kernel
        for kernel in report["kernels"]
        if "values" in kernel["types"]
        and "indices" not in kernel["types"]
        and not (kernel["name"] == "finish_kernel" and kernel["constants"]["KEEP"])
    ]
    assert len(found) > 50
    return found


def test_every_tile_in_the_tables_is_compiled(report):
    from prefer_kernels import tiles

    tables = [tiles.HOPPER if report["capability"] == 90 else tiles.AMPERE]
    tables += [tiles.INT8, tiles.MASKED, tiles.HEAVY, tiles.SPARSE, tiles.SPARSE_FLOAT32]
    compiled = set()
    for kernel in report["kernels"]:
        if kernel["name"] == "scan_kernel":
            rows, depth = kernel["constants"]["SHAPE"][2:]
            columns = kernel["constants"]["COLUMNS"]
            compiled.add((rows, columns, depth, kernel["warps"], kernel["stages"]))
    assert {tile[:5] for table in tables for tile in table} == compiled


def test_nothing_spills(report):
    assert [kernel for kernel in report["kernels"] if kernel["stack"]] == []


def test_no_atomics_can_change_the_bits_between_runs(report):
    assert [kernel for kernel in report["kernels"] if kernel["atomics"]] == []


def test_dense_products_use_the_tensor_cores(report):
    for kernel in dense_products(report):
        by_warp_groups = report["capability"] == 90 and kernel["constants"]["SHAPE"][2] >= 64
        assert (kernel["wgmma"], kernel["mma"]) == (by_warp_groups, not by_warp_groups), kernel


def test_sweeps_are_pipelined_and_load_16_bytes_at_a_time(report):
    for kernel in dense_products(report):
        if kernel["name"] != "finish_kernel" and kernel["constants"]["SHAPE"][0] % 16 == 0:
            assert kernel["pipelined"], kernel
            assert kernel["wide_loads"], kernel


def test_two_plain_programs_fit_a_processor(report):
    for kernel in dense_products(report):
        plain = kernel["types"]["values"] != "*fp32" and "mask" not in kernel["types"]
        if kernel["name"] == "scan_kernel" and plain and kernel["constants"]["SHAPE"][0] % 16 == 0:
            assert 2 * (kernel["shared"] + 1024) <= SHARED_BYTES[report["capability"]], kernel
            assert 2 * kernel["registers"] * kernel["warps"] * 32 <= 65536, kernel


def test_selection_loads_16_bytes_at_a_time(report):
    aligned = [kernel for kernel in report["kernels"] if kernel["constants"].get("F", 1) % 16 == 0]
    assert {kernel["wide_loads"] for kernel in aligned} == {True}


def test_new_batch_sizes_reuse_kernels(report):
    assert report["batch_compiles"] <= 5


def test_direct_launches_match_the_jit(report):
    assert report["direct_launches_match"]
