"""Sharing a CPU's work between threads, and leaving torch's own settings as they were."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prefer_fast.encoders.cores import a_core_each
from prefer_kernels import threads

pytestmark = pytest.mark.usefixtures("three_threads")


def test_each_item_runs_on_one_core_in_the_callers_mode():
    meeting = threading.Barrier(3, timeout=10)

    def work(item):
        meeting.wait()
        return item, torch.get_num_threads(), torch.is_inference_mode_enabled()

    with torch.inference_mode():
        assert a_core_each(work, range(6)) == [(item, 1, True) for item in range(6)]
    assert torch.get_num_threads() == 3


def test_an_error_reaches_the_caller_and_stops_the_rest():
    started = []
    with pytest.raises(ZeroDivisionError):
        threads.across_cores(lambda item: started.append(item) or 1 / 0, range(100), 3)
    assert len(started) <= 3
    assert torch.get_num_threads() == 3


def test_a_job_does_not_wait_for_a_helper_that_never_starts(monkeypatch):
    released = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(released.wait, 10)
        monkeypatch.setattr(threads, "_helpers", lambda: pool)
        assert threads.across_cores(abs, [-1, -2, -3], 2) == [1, 2, 3]
        assert not busy.done()
        released.set()


def test_a_job_gets_no_more_threads_than_it_repays_or_torch_has():
    assert [threads.threads_for(cycles) for cycles in (0, 1e3, 1e12)] == [1, 1, 3]


def test_the_caller_works_alone_once_python_is_shutting_down(monkeypatch):
    pool = ThreadPoolExecutor()
    pool.shutdown()
    monkeypatch.setattr(threads, "_helpers", lambda: pool)
    assert threads.across_cores(abs, [-1, -2, -3], 3) == [1, 2, 3]
