"""Keep a CPU's work fast when other programs have some of its cores.

Torch's threads meet after every operation, and spin while they wait. When one has no core to run
on, each meeting costs a time slice. So a long job is shared between threads that each run torch
on one core and meet once. That takes 0.1 ms to start, so a short job tries torch's threads first.
"""

import ctypes
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from time import perf_counter
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

# torch.set_num_threads also changes other threads. These two settings are the calling thread's.
_libraries = ctypes.PyDLL(torch._C.__file__)
_set_openmp_threads = getattr(_libraries, "omp_set_num_threads", None)
_swap_mkl_threads = getattr(_libraries, "MKL_Set_Num_Threads_Local", lambda threads: 0)

_TORCH_GRAIN = 32_768  # torch keeps a smaller tensor to one thread by itself
_SHORTEST_STALL = 0.001  # seconds; a time slice is longer
_PATIENCE = 20  # so that trying torch's threads again wastes a twentieth of the time at most
_LONGEST_WAIT = 5.0
_crowded_until = 0.0


def usable_threads() -> int:
    """Torch's number of threads, or 1 for a build without OpenMP, which keeps its own threads."""
    return torch.get_num_threads() if _set_openmp_threads else 1


def on_one_core(work: Callable[..., Result], *arguments: object) -> Result:
    """`work(*arguments)`, with torch kept to the calling thread."""
    threads = torch.get_num_threads()
    if threads == 1 or not _set_openmp_threads:
        return work(*arguments)
    _set_openmp_threads(1)
    mkl_threads = _swap_mkl_threads(1)
    try:
        return work(*arguments)
    finally:
        _swap_mkl_threads(mkl_threads)
        _set_openmp_threads(threads)


def lightly(work: Callable[..., Result], tensor: torch.Tensor, *arguments: object) -> Result:
    """A few passes over a tensor, which more cores would hardly speed up."""
    if tensor.numel() < _TORCH_GRAIN:
        return work(tensor, *arguments)
    return on_one_core(work, tensor, *arguments)


@lru_cache(4096)
def _seconds_on_one_core(kind: Hashable) -> list[float]:
    return []


def on_free_cores(kind: Hashable, work: Callable[..., Result], *arguments: object) -> Result:
    """A short job, on torch's threads unless those were lately slower than one core.

    Jobs of one `kind` take the same time. The first two run on one core, to learn it.
    """
    global _crowded_until
    if torch.get_num_threads() == 1:
        return work(*arguments)
    alone, start = _seconds_on_one_core(kind), perf_counter()
    if len(alone) < 2 or start < _crowded_until:
        result = on_one_core(work, *arguments)
        alone[:] = sorted([*alone, perf_counter() - start])[:2]
        return result
    result = work(*arguments)
    lost = perf_counter() - start - 1.5 * alone[0]
    if lost > _SHORTEST_STALL:
        _crowded_until = perf_counter() + min(_PATIENCE * lost, _LONGEST_WAIT)
    return result


@cache
def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block yet freed, up to 32 MB, and gives the rest back.

    Until it has seen a large one, every step's temporaries are paged in anew.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "prefer-fast")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def across_cores(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int | None = None
) -> list[Result]:
    """`map(work, items)`. The caller and its helpers each take the next item as they come free.

    Inside such work there is one usable thread, unless `threads` says otherwise.
    """
    _keep_freed_memory()
    count = min(threads or usable_threads(), len(items))
    if count <= 1:
        return on_one_core(list, map(work, items))
    results: dict[int, Result] = {}
    waiting = list(enumerate(items))[::-1]
    inference = torch.is_inference_mode_enabled()

    def drain() -> None:
        try:
            with torch.inference_mode(inference), torch.no_grad():
                for place, item in iter(take, None):
                    results[place] = work(item)
        finally:
            waiting.clear()  # after an error or Ctrl-C, the others stop too

    def take() -> tuple[int, Item] | None:
        try:
            return waiting.pop()
        except IndexError:
            return None

    helpers: list[Future[None]] = []
    with suppress(RuntimeError):  # once the main thread has ended, Python starts no more work
        helpers.extend(_helpers().submit(on_one_core, drain) for _ in range(count - 1))
    try:
        on_one_core(drain)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return [results[place] for place in range(len(items))]


def share_if_even(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> list[Result]:
    """`map(work, items)` for long items of one size: a CPU's whole rounds of them `across_cores`.

    Those left over would leave cores idle, so they run in turn on all of torch's threads.
    """
    shared = len(items) - len(items) % usable_threads() if device.type == "cpu" else 0
    return [*across_cores(work, items[:shared]), *map(work, items[shared:])]
