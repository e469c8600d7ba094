"""Classes dealt into groups, in the form that sums them evenly whatever the groups' sizes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prefer_fast.errors import PreferError
from prefer_fast.limits import MAX_LABELS
from prefer_fast.ops.inputs import Array, as_count, as_tensor
from prefer_kernels.weights import FAN

_CELL_SIZES = (32, 16, 4, 1)
_MOST_SLOTS_A_CLASS = 1.2  # a spare slot costs as much as a class


@dataclass(frozen=True, eq=False, repr=False)
class Groups:
    """Make one with `group_classes`.

    int32 `slots` [n, cell] lists the classes in cells that each belong to one group; a spare slot
    holds C. Each of `bounds` cuts the cells, or the runs before it, into runs of up to `FAN`. The
    last one's runs are the groups.
    """

    slots: Tensor
    bounds: list[Tensor]
    classes: int

    def __len__(self) -> int:
        return len(self.bounds[-1]) - 1

    def __repr__(self) -> str:
        return f"Groups({len(self):,} of {self.classes:,} classes, {self.slots.device})"

    def to(self, device: torch.device | str) -> "Groups":
        return Groups(self.slots.to(device), [b.to(device) for b in self.bounds], self.classes)


def group_classes(group_of_class: Array, count: int | None = None) -> Groups:
    """Prepare integers [C], each class's group from 0, for `grouped_topk`. Do it once.

    `count` is the number of groups, by default the highest plus one. A group may be empty.
    """
    given = as_tensor("group_of_class", group_of_class)
    if given.ndim != 1 or not len(given) or given.is_floating_point() or given.dtype == torch.bool:
        raise PreferError(
            f"group_of_class must be integers [C]; got {given.dtype} {list(given.shape)}"
        )
    group_of = given.to("cpu", torch.int64)
    lowest, highest = map(int, group_of.aminmax())
    count = highest + 1 if count is None else as_count("count", count)
    if lowest < 0 or highest >= count or count > MAX_LABELS:
        raise PreferError(
            f"groups are numbered from 0 to {min(max(count, 1), MAX_LABELS) - 1:,}; got {lowest:,} "
            f"to {highest:,}"
        )
    classes, sizes = len(group_of), group_of.bincount(minlength=count)
    most_slots = _MOST_SLOTS_A_CLASS * classes
    cell = next(n for n in _CELL_SIZES if n * _pieces(sizes, n).sum() <= most_slots)
    bounds = _cut(sizes, cell)
    places = bounds[:-1, None] + torch.arange(cell, device="cpu")
    in_order = group_of.argsort(stable=True)[places.clamp(max=classes - 1)]
    slots = in_order.where(places < bounds[1:, None], classes).int()

    sizes, passes = _pieces(sizes, cell), []
    while sizes.max() > FAN:
        passes.append(_cut(sizes, FAN).int())
        sizes = _pieces(sizes, FAN)
    passes.append(_starts(sizes).int())
    return Groups(slots, passes, classes).to(given.device)


def _pieces(sizes: Tensor, most: int) -> Tensor:
    return (sizes + most - 1) // most


def _starts(sizes: Tensor) -> Tensor:
    """[n] -> [n + 1], from 0 to their total."""
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])


def _cut(sizes: Tensor, most: int) -> Tensor:
    """The bounds that cut adjoining runs of these sizes into pieces of at most `most`."""
    starts, pieces = _starts(sizes), _pieces(sizes, most)
    shift = (starts - most * _starts(pieces))[:-1].repeat_interleave(pieces)
    return torch.cat([shift + most * torch.arange(len(shift), device="cpu"), starts[-1:]])
