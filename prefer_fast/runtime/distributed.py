"""The processes that share one job under torchrun. A lone process is a world of one."""

import atexit
import os
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from prefer_fast.errors import PreferError, first_line
from prefer_fast.runtime.devices import DeviceLike

Item = TypeVar("Item")

# Ranks meet after every step, so only a lost machine keeps one waiting this long.
_PATIENCE = timedelta(minutes=10)
# The one reference to our process group, so that `_leave` can free it.
_groups: list[Any] = []


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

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
        with self._meeting():
            dist.all_gather_object(items, item, group=_groups[0])
        return items

    def collect(self, item: Item) -> list[Item]:
        """Every rank's item on rank 0, and on the others only their own."""
        if self.size == 1:
            return [item]
        items: list[Any] | None = [None] * self.size if self.is_main else None
        with self._meeting():
            dist.gather_object(item, items, dst=0, group=_groups[0])
        return items or [item]

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            traceback.clear_frames(error.__traceback__)  # they hold the group
            raise PreferError(
                f"rank {self.rank} lost another rank, so the job stops: {first_line(error):.200}"
            ) from error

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

    def parts_in_order(
        self, own: Iterator[tuple[Item, bool]], parts: int, to_all: bool
    ) -> Iterator[Item]:
        """As `in_order`, for parts that each give results up to one marked as their last.

        Only rank 0 gets any, unless `to_all`. Ranks meet after every result, so that a long part
        is not taken for a lost machine, and a result waits only for the earlier parts of its round.
        """
        for start in range(0, parts, self.size):
            waiting: list[list[Item]] = [[] for _ in range(self.size)]
            is_busy = start + self.rank < parts
            while True:
                result, is_last = next(own) if is_busy else (None, True)
                is_busy = not is_last
                results = self.gather(result) if to_all else self.collect(result)
                for held, one in zip(waiting, results, strict=False):
                    held += [one] if one is not None and (to_all or self.is_main) else []
                yield from waiting[0]
                waiting[0].clear()
                if not any(self.gather(is_busy)):
                    break
            yield from chain.from_iterable(waiting)


def _leave(is_ours: bool) -> None:
    """A gloo thread that frees a tensor while Python shuts down aborts the process.

    The threads are joined only when their group is freed; destroying it is not enough.
    """
    if dist.is_initialized():
        with suppress(ValueError):  # the caller has destroyed it and started another
            dist.destroy_process_group(None if is_ours else _groups[0])
    _groups.clear()


@cache
def join_world(distributed: bool) -> World:
    """All of torchrun's processes, or this one alone. Only small results travel, so gloo serves."""
    if not distributed:
        return World()
    is_ours = not dist.is_initialized()
    try:
        if is_ours:
            dist.init_process_group("gloo", timeout=_PATIENCE)
        _groups.append(dist.new_group(backend="gloo", timeout=_PATIENCE))
    except (RuntimeError, ValueError) as error:
        raise PreferError(f"cannot join the other ranks: {first_line(error)}") from error
    atexit.register(_leave, is_ours)
    return World(dist.get_rank(), dist.get_world_size())
