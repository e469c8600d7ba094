"""The PyTorch back end of sums by group. It mirrors `prefer_kernels.groups`."""

import torch
from torch import Tensor

from prefer_fast.ops import torch_scoring
from prefer_fast.ops.chunks import chunk_elements, row_chunks, spans
from prefer_fast.ops.ranking import topk_of_logits
from prefer_fast.ops.torch_scoring import Weights

_LOGITS_HELD = 1 << 25


def cell_logits(
    images: Tensor,
    weights: Weights,
    slots: Tensor,
    scale: float,
    centre: Tensor | None,
    bias: float,
) -> tuple[Tensor, Tensor]:
    common: Tensor | float = bias
    if centre is not None:
        lengths = torch.linalg.vector_norm(images, dim=1, keepdim=True, dtype=torch.float64)
        images = images.float() * lengths.reciprocal().float()
        common = (images * centre).sum(1, keepdim=True) * scale + bias
    (batch, channels), (cells, cell) = images.shape, slots.shape
    classes = torch_scoring.count_classes(weights)
    sums = images.new_empty((batch, cells), dtype=torch.float32)
    peaks = torch.empty_like(sums)
    # A short batch's logits are far fewer than the weights, and so cheaper to put in order.
    is_short = batch * classes <= _LOGITS_HELD
    held = torch_scoring.scaled_logits(images, weights, 1.0) if is_short else None
    elements = chunk_elements(images.device, roomy=not is_short)
    for some in spans(
        cells, max(1, elements // cell // (batch if is_short else max(batch, channels)))
    ):
        # With a cell's classes far apart, reducing it is an element-wise operation.
        columns = slots[some].T.flatten()
        spare = torch.zeros_like(columns, dtype=torch.float32)
        spare.masked_fill_(columns == classes, -torch.inf)
        columns = columns.clamp(max=classes - 1).long()
        if held is None:
            logits = torch_scoring.scaled_logits(images, _gather(weights, columns), 1.0)
        else:
            logits = held.gather(1, columns.expand(batch, -1))
        logits = torch.add(spare, logits, alpha=scale, out=logits).unflatten(1, (cell, -1))
        peaks[:, some] = peak = logits.amax(1)
        # Lower exponents would give denormal numbers, which a CPU is very slow at.
        sums[:, some] = logits.sub_(peak[:, None]).clamp_(min=-80).exp_().sum(1).log_()
    peaks += common
    return sums.add_(peaks), peaks


def _gather(weights: Weights, classes: Tensor) -> Weights:
    values, indices, scales, _ = weights
    return (
        values.index_select(0 if indices is None else 1, classes),
        None if indices is None else indices.index_select(1, classes),
        None if scales is None else scales.index_select(0, classes),
        None,
    )


def join_cells(sums: Tensor, peaks: Tensor, bounds: Tensor, fan: int) -> tuple[Tensor, Tensor]:
    cells = bounds[:-1] + torch.arange(fan, device=bounds.device)[:, None]
    spare = torch.zeros_like(cells, dtype=torch.float32)
    spare.masked_fill_(cells >= bounds[1:], -torch.inf)
    cells = cells.clamp(max=sums.shape[1] - 1).flatten()

    def runs_of(values: Tensor) -> Tensor:
        return values.index_select(1, cells).unflatten(1, spare.shape).add_(spare)

    joined_sums = sums.new_empty((len(sums), len(bounds) - 1))
    joined_peaks = torch.empty_like(joined_sums)
    for rows in row_chunks(len(sums), len(cells), sums.device):
        joined_sums[rows] = runs_of(sums[rows]).logsumexp(1)
        joined_peaks[rows] = runs_of(peaks[rows]).amax(1)
    return joined_sums, joined_peaks


def rank_groups(sums: Tensor, peaks: Tensor, k: int, sigmoid: bool) -> list[Tensor]:
    top = topk_of_logits(sums, k)
    if sigmoid:
        top = top._replace(probabilities=top.logits.sigmoid())
    return [*top, peaks.gather(1, top.indices)]
