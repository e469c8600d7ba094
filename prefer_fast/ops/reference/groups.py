"""Sums by group: each cell's classes, and then each run of cells, by a log-sum-exp."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from prefer_fast.ops.chunks import spans
from prefer_fast.ops.ranking import topk_of_logits
from prefer_fast.ops.reference.scoring import masked_logits, unit_and_common
from prefer_kernels.weights import FAN, Weights

_LOGITS_HELD = 1 << 25


def _gathered(values: Tensor, places: Tensor) -> Tensor:
    """[B, n] at `places` [m, size] -> [B, m, size]. The place n holds minus infinity."""
    return pad(values, (0, 1), value=-torch.inf)[:, places]


def group_logits(
    embeddings: Tensor,
    weights: Weights,
    slots: Tensor,
    bounds: list[Tensor],
    scale: float,
    centre: Tensor | None,
    bias: float,
) -> tuple[Tensor, Tensor]:
    images, common = unit_and_common(embeddings, centre, scale, bias)
    all_sums = common.new_empty((len(images), len(bounds[-1]) - 1))
    all_peaks = torch.empty_like(all_sums)
    widest = max(slots.numel(), *(FAN * len(runs) for runs in bounds))
    for rows in spans(len(images), max(1, _LOGITS_HELD // widest)):
        cells = _gathered(masked_logits(images[rows], weights, torch.float32).mul_(scale), slots)
        sums, peaks = cells.logsumexp(2), cells.amax(2)
        for runs in bounds:
            places = runs[:-1, None] + torch.arange(FAN, device=runs.device)
            places = places.where(places < runs[1:, None], sums.shape[1])
            sums, peaks = _gathered(sums, places).logsumexp(2), _gathered(peaks, places).amax(2)
        all_sums[rows], all_peaks[rows] = sums + common[rows, None], peaks + common[rows, None]
    return all_sums, all_peaks


def rank_groups(sums: Tensor, peaks: Tensor, k: int, sigmoid: bool) -> Sequence[Tensor]:
    top = topk_of_logits(sums, k)
    if sigmoid:
        top = top._replace(probabilities=top.logits.sigmoid())
    return *top, peaks.gather(1, top.indices)
