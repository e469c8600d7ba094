"""The PyTorch back end of sums by group. It mirrors `prefer_kernels.gpu.groups`."""

from collections.abc import Callable

import torch
from torch import Tensor

from prefer_fast.ops import torch_scoring
from prefer_fast.ops.chunks import CPU_ELEMENTS, GPU_ELEMENTS, spans
from prefer_fast.ops.ranking import topk_of_logits
from prefer_fast.ops.torch_scoring import Weights, scaled_logits, some_classes
from prefer_fast.runtime.threads import across_cores

_LOGITS_HELD = 1 << 25


def _in_pieces(work: Callable[[slice], None], like: Tensor, count: int, elements_each: int) -> None:
    """On a CPU each core takes whole pieces, small enough for its cache."""
    elements = 2 * CPU_ELEMENTS if like.is_cpu else GPU_ELEMENTS
    pieces = list(spans(count, max(1, elements // elements_each)))
    across_cores(work, pieces, None if like.is_cpu else 1)


def cell_logits(
    images: Tensor,
    weights: Weights,
    slots: Tensor,
    scale: float,
    centre: Tensor | None,
    bias: float,
) -> tuple[Tensor, Tensor]:
    common = images.new_full((len(images),), bias, dtype=torch.float32)
    if centre is not None:
        images, common = torch_scoring.unit_and_common(images, centre, scale, bias)
    (batch, channels), (cells, cell) = images.shape, slots.shape
    classes = torch_scoring.count_classes(weights)
    sums = common.new_empty((batch, cells))
    peaks = torch.empty_like(sums)
    # A short batch's logits are far fewer than the weights, and so cheaper to put in order.
    held = common.new_empty((classes, batch)) if batch * classes <= _LOGITS_HELD else None

    def hold(some: slice) -> None:
        assert held is not None
        held[some] = scaled_logits(images, some_classes(weights, some), 1.0).T

    def reduce(some: slice) -> None:
        # With a cell's classes far apart, reducing it is an element-wise operation.
        columns = slots[some].T.flatten()
        spare = _minus_infinity_where(columns == classes)
        columns = columns.clamp(max=classes - 1).long()
        if held is None:
            logits = scaled_logits(images, some_classes(weights, columns), 1.0)
        else:
            logits = held.index_select(0, columns).T
        logits = torch.add(spare, logits, alpha=scale, out=logits).unflatten(1, (cell, -1))
        peak = logits.amax(1)
        # Lower exponents would give denormal numbers, which a CPU is very slow at.
        totals = logits.sub_(peak[:, None]).clamp_(min=-80).exp_().sum(1)
        peaks[:, some] = peak.add_(common[:, None])
        sums[:, some] = totals.log_().add_(peak)

    if held is not None:
        _in_pieces(hold, images, classes, max(batch, 32))
    _in_pieces(reduce, images, cells, cell * max(batch, channels if held is None else 8))
    return sums, peaks


def _minus_infinity_where(mask: Tensor) -> Tensor:
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill_(mask, -torch.inf)


def join_cells(sums: Tensor, peaks: Tensor, bounds: Tensor, fan: int) -> tuple[Tensor, Tensor]:
    if bounds.is_cpu:
        fan = max(1, int(bounds.diff().max()))
    cells = bounds[:-1] + torch.arange(fan, device=bounds.device)[:, None]
    spare = _minus_infinity_where(cells >= bounds[1:])
    cells = cells.clamp(max=sums.shape[1] - 1).flatten()
    joined_sums = sums.new_empty((len(sums), len(bounds) - 1))
    joined_peaks = torch.empty_like(joined_sums)

    def runs_of(values: Tensor) -> Tensor:
        return values.gather(1, cells.expand(len(values), -1)).unflatten(1, spare.shape).add_(spare)

    def join(rows: slice) -> None:
        joined_sums[rows] = runs_of(sums[rows]).logsumexp(1)
        joined_peaks[rows] = runs_of(peaks[rows]).amax(1)

    _in_pieces(join, sums, len(sums), 4 * len(cells))
    return joined_sums, joined_peaks


def rank_groups(sums: Tensor, peaks: Tensor, k: int, sigmoid: bool) -> list[Tensor]:
    top = topk_of_logits(sums, k)
    if sigmoid:
        top = top._replace(probabilities=top.logits.sigmoid())
    return [*top, peaks.gather(1, top.indices)]
