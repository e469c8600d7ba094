"""The one way in which work is shared between a CPU's cores.

Threads take whole pieces as they come free, sleep while they wait, and meet once. So a job loses
little when other programs have some of the cores.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

# Waking a thread and waiting for it takes about a third as long as this much work does.
_LEAST_CYCLES_A_THREAD = 300_000


def threads_for(cycles: float) -> int:
    """How many of torch's threads a job repays, given its rough cost on one core."""
    repaid = int(cycles // _LEAST_CYCLES_A_THREAD)
    return min(repaid, torch.get_num_threads()) if repaid else 1


def even_spans(count: int, parts: int) -> list[slice]:
    """`parts` runs that differ in length by one at most."""
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "prefer-fast")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def across_cores(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """`map(work, items)`, on the calling thread and up to `threads - 1` helpers."""
    threads = min(threads, len(items))
    if threads <= 1:
        return list(map(work, items))
    results: dict[int, Result] = {}
    waiting = deque(enumerate(items))

    def drain() -> None:
        try:
            while True:
                try:
                    place, item = waiting.popleft()
                except IndexError:
                    return
                results[place] = work(item)
        finally:
            waiting.clear()  # after an error or Ctrl-C, the others stop too

    helpers: list[Future[None]] = []
    with suppress(RuntimeError):  # once the main thread has ended, Python starts no more work
        helpers.extend(_helpers().submit(drain) for _ in range(threads - 1))
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [results[place] for place in range(len(items))]
