"""Give each core of a CPU a part of a tower's work, with torch kept to that one core.

Torch's own threads meet after every operation, which costs a tower up to a third of its speed.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from prefer_kernels.threads import across_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def on_one_core(work: Callable[..., Result], *arguments: object) -> Result:
    """Unlike `torch.set_num_threads`, OpenMP's limit is the calling thread's own."""
    torch.get_num_threads()  # a thread's first call into torch sets that limit
    with _openmp().limit(limits=1):
        return work(*arguments)


def a_core_each(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map(work, items)`, in the caller's inference mode."""
    inference = torch.is_inference_mode_enabled()

    def in_callers_mode(item: Item) -> Result:
        with torch.inference_mode(inference), torch.no_grad():
            return work(item)

    return across_cores(partial(on_one_core, in_callers_mode), items, torch.get_num_threads())


def share_if_even(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> list[Result]:
    """`map(work, items)` for long items of one size: a CPU's whole rounds of them `a_core_each`.

    Those left over would leave cores idle, so they run in turn on all of torch's threads.
    """
    shared = len(items) - len(items) % torch.get_num_threads() if device.type == "cpu" else 0
    return [*a_core_each(work, items[:shared]), *map(work, items[shared:])]
