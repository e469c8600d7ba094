"""The processes that share one job under torchrun. A lone process is a world of one."""

import atexit
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from prefer_fast.errors import PreferError, first_line
from prefer_fast.runtime.devices import DeviceLike

Item = TypeVar("Item")

# Ranks meet after every step, so only a lost machine keeps one waiting this long.
_PATIENCE = timedelta(minutes=10)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def device(self, asked: DeviceLike) -> DeviceLike:
        """Each rank takes its own GPU unless told which."""
        any_gpu = asked is None or str(asked) == "cuda"
        if self.size > 1 and any_gpu and torch.cuda.is_available():
            local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
            return f"cuda:{local_rank % torch.cuda.device_count()}"
        return asked

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, on every rank. Tensors in it must be on the CPU."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(items, item, group=self.group)
        except RuntimeError as error:
            raise PreferError(
                f"rank {self.rank} lost another rank, so the job stops: {first_line(error):.200}"
            ) from error
        return items

    def agree(self, what: str, value: object) -> None:
        """Refuse to go on if the ranks were given different work."""
        if any(other != value for other in self.gather(value)):
            raise PreferError(f"the ranks differ in {what}; each must be given the same")

    def own_steps(self, steps: Sequence[Item]) -> Sequence[Item]:
        """This rank's steps: they are dealt out in turn."""
        return steps[self.rank :: self.size]

    def in_order(self, own: Iterable[Item], steps: int) -> Iterator[Item]:
        """The results of all steps, on every rank, from the results of each rank's `own_steps`."""
        results = iter(own)
        for start in range(0, steps, self.size):
            gathered = self.gather(next(results, None))
            yield from gathered[: steps - start]  # type: ignore[misc]


def _leave() -> None:
    """gloo's threads can abort a process that exits while they still run."""
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def join_world(distributed: bool) -> World:
    """All of torchrun's processes, or this one alone. Only small results travel, so gloo serves."""
    if not distributed:
        return World()
    try:
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_PATIENCE)
            atexit.register(_leave)
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    except (RuntimeError, ValueError) as error:
        raise PreferError(f"cannot join the other ranks: {first_line(error)}") from error
    return World(dist.get_rank(), dist.get_world_size(), group)
