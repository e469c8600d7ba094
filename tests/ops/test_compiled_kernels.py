"""What the real compiler makes of the kernels for an A100 and an H100. Needs no GPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.simulator import needs_compiler, run_simulated

pytest.importorskip("triton")
pytestmark = needs_compiler

REPORTER = "tests.ops.compile_report"
# Of one SM. The system keeps 1 KiB of it for each program.
SHARED_BYTES = {80: 164 * 1024, 90: 228 * 1024}


@pytest.fixture(scope="module")
def reports():
    """Both at once, since compiling takes minutes."""
    with ThreadPoolExecutor() as pool:
        return {
            capability: pool.submit(run_simulated, f"sm_{capability}", "-m", REPORTER)
            for capability in SHARED_BYTES
        }


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def report(request, reports):
    """Loading refuses a kernel with too much shared memory, so the report would not be made."""
    printed = reports[request.param].result()
    return {"capability": request.param, **json.loads(printed.splitlines()[-1])}


def dense_products(report):
    found = [
        kernel
        for kernel in report["kernels"]
        if "values_ptr" in kernel["types"]
        and "indices_ptr" not in kernel["types"]
        and not (kernel["name"] == "finish_kernel" and kernel["constants"]["STORE_LOGITS"])
    ]
    assert len(found) > 50
    return found


def test_every_tile_in_the_tables_is_compiled(report):
    from prefer_kernels.gpu import tiles

    tables = [tiles.HOPPER if report["capability"] == 90 else tiles.AMPERE]
    tables += [tiles.INT8, tiles.MASKED, tiles.HEAVY, tiles.SPARSE, tiles.SPARSE_FLOAT32]
    compiled = set()
    for kernel in report["kernels"]:
        if kernel["name"] == "scan_kernel":
            blocks = (kernel["constants"][f"BLOCK_{axis}"] for axis in "MNK")
            compiled.add((*blocks, kernel["warps"], kernel["stages"]))
    assert {tile[:5] for table in tables for tile in table} == compiled


def test_nothing_spills(report):
    assert [kernel for kernel in report["kernels"] if kernel["stack"]] == []


def test_no_atomics_can_change_the_bits_between_runs(report):
    assert [kernel for kernel in report["kernels"] if kernel["atomics"]] == []


def test_dense_products_use_the_tensor_cores(report):
    for kernel in dense_products(report):
        by_warp_groups = report["capability"] == 90 and kernel["constants"]["BLOCK_M"] >= 64
        assert (kernel["wgmma"], kernel["mma"]) == (by_warp_groups, not by_warp_groups), kernel


def test_sweeps_are_pipelined_and_load_16_bytes_at_a_time(report):
    for kernel in dense_products(report):
        if kernel["name"] != "finish_kernel" and kernel["constants"]["F"] % 16 == 0:
            assert kernel["pipelined"], kernel
            assert kernel["wide_loads"], kernel


def test_two_plain_programs_fit_an_sm(report):
    for kernel in dense_products(report):
        plain = kernel["types"]["values_ptr"] != "*fp32" and "mask_ptr" not in kernel["types"]
        if kernel["name"] == "scan_kernel" and plain and kernel["constants"]["F"] % 16 == 0:
            assert 2 * (kernel["shared"] + 1024) <= SHARED_BYTES[report["capability"]], kernel
            assert 2 * kernel["registers"] * kernel["warps"] * 32 <= 65536, kernel


def test_selection_loads_16_bytes_at_a_time(report):
    aligned = [kernel for kernel in report["kernels"] if "BLOCK_F" in kernel["constants"]]
    aligned = [kernel for kernel in aligned if kernel["constants"]["F"] % 16 == 0]
    assert {kernel["wide_loads"] for kernel in aligned} == {True}


def test_new_batch_sizes_reuse_kernels(report):
    assert report["batch_compiles"] <= 6
