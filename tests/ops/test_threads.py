"""Sharing a CPU's work between threads, and leaving torch's own settings as they were."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prefer_fast.ops import masked_topk, torch_scoring
from prefer_fast.runtime import threads
from tests.ops.support import assert_topk, exact_logits, unit


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_each_item_runs_on_one_core_in_the_callers_mode():
    meeting = threading.Barrier(2, timeout=10)

    def work(item):
        meeting.wait()
        return item, torch.get_num_threads(), torch.is_inference_mode_enabled()

    with torch.inference_mode():
        assert threads.across_cores(work, range(4), 2) == [(item, 1, True) for item in range(4)]
    assert torch.get_num_threads() == 3


def test_an_error_reaches_the_caller_and_stops_the_rest():
    started = []
    with pytest.raises(ZeroDivisionError):
        threads.across_cores(lambda item: started.append(item) or 1 / 0, range(100))
    assert len(started) <= 3
    assert torch.get_num_threads() == 3


def test_short_jobs_leave_torchs_threads_while_those_stall(monkeypatch):
    clock, used = [0.0], []
    monkeypatch.setattr(threads, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(threads, "_crowded_until", 0.0)

    def work(seconds_if_shared):
        used.append(torch.get_num_threads())
        clock[0] += seconds_if_shared if used[-1] > 1 else 0.001

    kind = object()
    for seconds in [0.0005] * 100 + [0.02] * 1000 + [0.0005] * 1000:
        threads.on_free_cores(kind, work, seconds)
    assert used[:100] == [1, 1] + [3] * 98
    assert 1 <= used[100:1100].count(3) <= 4
    assert set(used[-500:]) == {3}


@pytest.mark.parametrize(("batch", "classes"), [(2, 2), (5, 700), (400, 50)])
def test_a_long_topk_is_shared_by_classes_or_by_rows(monkeypatch, batch, classes):
    monkeypatch.setattr(torch_scoring, "_SHORT_PRODUCT", 0)
    images, weights = unit(batch, 16), unit(classes, 16, seed=1)
    assert_topk(masked_topk(images, weights, backend="torch"), exact_logits(images, weights), 5)


def test_the_caller_works_alone_once_python_is_shutting_down(monkeypatch):
    pool = ThreadPoolExecutor()
    pool.shutdown()
    monkeypatch.setattr(threads, "_helpers", lambda: pool)
    assert threads.across_cores(abs, [-1, -2, -3]) == [1, 2, 3]
