"""The PyTorch back end of selection: the reference, a chunk of classes at a time."""

import numpy as np
import torch
from torch import Tensor

from prefer_fast.ops import reference
from prefer_fast.ops.chunks import row_chunks
from prefer_fast.ops.inputs import all_finite
from prefer_fast.ops.rule import Rule, Summary


def summarise(text: Tensor, domains: Tensor, rule: Rule) -> tuple[Summary, Tensor]:
    """The summary, and a scalar that is true where some input was not finite."""
    embeddings = text.new_empty(text.shape, dtype=torch.float32)
    evidence = torch.empty_like(embeddings) if rule.selects else None
    for rows in row_chunks(len(text), domains[0].numel(), text.device):
        own, imagined = text[rows].float(), domains[rows].float()
        embeddings[rows] = own if rule.method == "paper" else reference.ensemble(own, imagined)
        if evidence is None:
            continue
        if rule.method == "paper":
            evidence[rows] = reference.scores(own, imagined, rule.score)
        else:
            evidence[rows] = reference.standard_error(imagined)
    finite = all_finite(embeddings)
    if evidence is not None:
        finite &= all_finite(evidence)
    return Summary(embeddings, evidence), ~finite


def select(
    embeddings: Tensor,
    evidence: Tensor,
    centre: Tensor | None,
    counts: Tensor | int | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Mask, weights and counts: by `stable` where there is a centre, and otherwise by `paper`."""
    mask = embeddings.new_empty(embeddings.shape, dtype=torch.bool)
    weights = embeddings.new_empty(embeddings.shape, dtype=dtype)
    kept = embeddings.new_empty(len(embeddings), dtype=torch.int64)
    for rows in row_chunks(len(embeddings), embeddings.shape[1], embeddings.device):
        signal = embeddings[rows] if centre is None else embeddings[rows] - centre
        if centre is not None and counts is None:
            mask[rows] = signal.abs() > evidence[rows]
        else:
            merit = evidence[rows] if centre is None else signal.abs()
            budget = counts[rows] if isinstance(counts, Tensor) else counts
            mask[rows] = reference.best_channels(merit, budget)
        weights[rows] = torch.where(mask[rows], signal, 0)
        kept[rows] = mask[rows].sum(1)
    return mask, weights, kept


def kneed_counts(scores: Tensor) -> Tensor:
    """Each class's first knee, [C], by the kneed package; every channel where it finds none."""
    from kneed import KneeLocator

    channels = scores.shape[1]
    positions = np.arange(1, channels + 1)

    def count(row: Tensor) -> int:
        curve = np.sort(row.numpy())[::-1]
        if curve[0] == curve[-1]:  # kneed would divide by zero
            return channels
        knee = KneeLocator(positions, curve, curve="convex", direction="decreasing").knee
        return channels if knee is None else int(knee)

    return torch.tensor([count(row) for row in scores.cpu()], device=scores.device)
