"""The default benchmark's cases for pytest-benchmark.

pytest tests/ops/test_speed.py --benchmark-only
"""

import pytest
import torch

from benchmarks import cases, contenders
from tests.ops.support import DEVICE


@pytest.fixture(autouse=True)
def only_when_asked(request):
    if not request.config.getoption("benchmark_only", False):
        pytest.skip("timed only with --benchmark-only")


@pytest.mark.parametrize("name", [contenders.OURS, "eager"])
@pytest.mark.parametrize("case", cases.default_slice(DEVICE == "cuda"), ids=str)
def test_speed(benchmark, case, name):
    contest = contenders.prepare(case, torch.device(DEVICE), [name])
    function, arguments, _ = contest.contenders[name]

    def finish():
        answer = function(*arguments)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return answer

    assert contest.is_right(name, finish())
    benchmark.group = str(case)
    benchmark(finish)
