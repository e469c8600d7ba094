"""Score images against groups of classes, such as the nodes on one level of a taxonomy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prefer_fast.choices import Backend
from prefer_fast.errors import PreferError
from prefer_fast.ops import reference
from prefer_fast.ops.backends import kernels_for
from prefer_fast.ops.chunks import spans
from prefer_fast.ops.custom_op import custom_op
from prefer_fast.ops.grouping import Groups
from prefer_fast.ops.inputs import Array, as_count, as_scale, check_device
from prefer_fast.ops.packing import PackedWeights
from prefer_fast.ops.ranking import empty_topk
from prefer_fast.ops.scoring import checked_operands
from prefer_kernels.weights import Weights

# Images go through in runs that have no more cells, or groups, than this between them.
WORKSPACE_CELLS = 1 << 25


class GroupTopK(NamedTuple):
    indices: Tensor  # int64 [B, k]: groups, best first
    logits: Tensor  # float32 [B, k]: the log-sum-exp of each one's scaled logits
    probabilities: Tensor  # float32 [B, k]: the sum of its classes'
    log_normaliser: Tensor  # float32 [B], the log-sum-exp over all classes
    peaks: Tensor  # float32 [B, k]: the scaled logit of its best class


def grouped_topk(
    images: Array,
    weights: Array | PackedWeights,
    groups: Groups,
    k: int = 5,
    scale: float = 100.0,
    *,
    backend: Backend = "auto",
) -> GroupTopK:
    """Each image's k most probable groups, under a softmax over all classes.

    Args:
        images: Embeddings [B, F], used as they are.
        weights: Class weights [C, F], or the result of `pack_weights`.
        groups: From `group_classes`, on the same device.
        k: More than there are groups gives them all.
        scale: What logits are multiplied by.
        backend: `auto` is Triton on a GPU, Numba on an x86 CPU, and otherwise PyTorch.
    """
    if not isinstance(groups, Groups):
        raise PreferError(f"groups must come from group_classes; got {type(groups).__name__}")
    scale, (images, _) = as_scale(scale), checked_operands(images, weights, None, None)

    def best(some: Tensor) -> GroupTopK:
        logits = group_logits(some, weights, groups, scale, None, None, backend)
        return rank_groups(*logits, k, False, backend)

    return GroupTopK(*in_runs(best, images, len(groups)))


def in_runs(
    compute: Callable[[Tensor], Sequence[Tensor]], images: Tensor, cells: int
) -> Sequence[Tensor]:
    """`compute(images)`, for work that holds this many cells for each image."""
    most = max(1, WORKSPACE_CELLS // cells)
    if images.shape[0] <= most:
        return compute(images)
    parts = [compute(images[rows]) for rows in spans(images.shape[0], most)]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def group_logits(
    images: Array,
    weights: Array | PackedWeights,
    groups: Groups,
    scale: float,
    centre: Tensor | None,
    bias: float | None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Every group's log-sum-exp and peak, two float32 [B, G]. A `centre` is `centred_topk`'s."""
    images, parts = checked_operands(images, weights, None, centre)
    if (classes := parts.classes) != groups.classes:
        raise PreferError(f"the groups hold {groups.classes:,} classes but the weights {classes:,}")
    check_device("groups", groups.slots, "weights", images.device)
    operands = images, groups.slots, groups.bounds, *parts[:3]
    sums, peaks = _group_logits(*operands, scale, centre, bias or 0.0, backend)
    return sums, peaks


def rank_groups(sums: Tensor, peaks: Tensor, k: int, sigmoid: bool, backend: Backend) -> GroupTopK:
    """The k best of what `group_logits` gave. With `sigmoid`, a group has its classes' odds."""
    k = min(as_count("k", k), sums.shape[1])
    return GroupTopK(*_rank_groups(sums, peaks, k, sigmoid, backend))


def _empty_logits(images: Tensor, slots: Tensor, bounds: list[Tensor], *_: object) -> list[Tensor]:
    sums = images.new_empty((images.shape[0], bounds[-1].shape[0] - 1), dtype=torch.float32)
    return [sums, torch.empty_like(sums)]


@custom_op(_empty_logits)
def _group_logits(
    images: Tensor,
    slots: Tensor,
    bounds: list[Tensor],
    values: Tensor,
    indices: Tensor | None,
    scales: Tensor | None,
    scale: float,
    centre: Tensor | None,
    bias: float,
    backend: str,
) -> list[Tensor]:
    kernels = kernels_for(backend, images.device)
    if images.shape[0] == 0:
        return _empty_logits(images, slots, bounds)
    weights = Weights(values, indices, scales).contiguous()

    def reduce(some: Tensor) -> Sequence[Tensor]:
        return kernels.group_logits(some, weights, slots, bounds, scale, centre, bias)

    return list(in_runs(reduce, images.contiguous(), len(slots)))


def _empty_ranking(sums: Tensor, peaks: Tensor, k: int, *_: object) -> list[Tensor]:
    return [*empty_topk(sums, k), sums.new_empty((sums.shape[0], k))]


@custom_op(_empty_ranking)
def _rank_groups(sums: Tensor, peaks: Tensor, k: int, sigmoid: bool, backend: str) -> list[Tensor]:
    kernels = kernels_for(backend, sums.device)
    if sums.shape[0] == 0:
        return _empty_ranking(sums, peaks, k)
    rank = kernels.rank_groups if k <= kernels.MAX_K else reference.rank_groups
    return list(rank(sums.contiguous(), peaks.contiguous(), k, sigmoid))
