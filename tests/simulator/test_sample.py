"""The part of `make simulate` that every test run takes: each kernel, on both architectures."""

import re

import pytest

from tests import simulator

pytest.importorskip("triton")

SAMPLE = [
    "tests/simulator/test_simulator.py",
    "tests/engine/test_slim_host.py",
    "tests/engine/test_commands.py::test_build_then_classify_equals_the_python_api",
    "tests/ops/test_groups.py::test_centre_bias_empty_groups_and_bad_rows",
    "tests/ops/test_head.py::test_the_head_matches_float64",
    "tests/ops/test_head.py::test_pytorch_only_allocates",
    "tests/ops/test_head.py::test_on_a_gpu_a_long_batch_takes_sparse_weights_as_dense",
    "tests/ops/test_head.py::test_the_dense_copy_follows_a_loaded_state_dict",
    "tests/ops/test_scoring.py::test_a_batch_in_several_chunks",
    "tests/ops/test_scoring.py::test_a_masked_nan_weight_is_ignored",
    "tests/ops/test_selection.py::test_streaming_equals_one_call",
]


@simulator.needs_compiler
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_runs_as_compiled_code(architecture):
    printed = simulator.run_simulated(f"{architecture},cuda", "-m", "pytest", "-q", *SAMPLE)
    sources = (simulator.ROOT / "kernels").rglob("*.py")
    kernels = {
        name for path in sources for name in re.findall(r"def (\w+_kernel)\(", path.read_text())
    }
    assert set(re.search(r"Simulated kernels: (.*)", printed)[1].split()) == kernels
