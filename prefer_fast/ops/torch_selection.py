"""The PyTorch back end of selection: the reference, a chunk of classes at a time.

Its functions mirror the launchers in `prefer_kernels`, whose docstrings give the shapes.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from prefer_fast.choices import Score
from prefer_fast.ops import reference
from prefer_fast.ops.chunks import row_chunks
from prefer_fast.ops.inputs import all_finite

Formula = Callable[[Tensor, Tensor], Tensor]


def _by_chunks(text: Tensor, domains: Tensor, *formulas: Formula) -> tuple[list[Tensor], Tensor]:
    """Each formula's float32 [C, F], and whether an input was not finite."""
    results = [text.new_empty(text.shape, dtype=torch.float32) for _ in formulas]
    for rows in row_chunks(len(text), domains[0].numel(), text.device):
        own, imagined = text[rows].float(), domains[rows].float()
        for result, formula in zip(results, formulas, strict=True):
            result[rows] = formula(own, imagined)
    # NaN and infinity in the domains reach every formula's result.
    return results, ~(all_finite(text) & all_finite(results[0]))


def scores(text: Tensor, domains: Tensor, score: Score) -> tuple[Tensor, Tensor]:
    results, not_finite = _by_chunks(text, domains, partial(reference.scores, score=score))
    return results[0], not_finite


def select_by_scores(
    text: Tensor, domains: Tensor, score: Score, budget: int | None
) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    evidence, not_finite = scores(text, domains, score)
    return select(text, evidence, None, budget, text.dtype), not_finite


def ensemble(
    text: Tensor, domains: Tensor, with_errors: bool
) -> tuple[tuple[Tensor, Tensor | None, Tensor], Tensor]:
    extra = [lambda _, imagined: reference.standard_error(imagined)] if with_errors else []
    (ensembles, *errors), not_finite = _by_chunks(text, domains, reference.ensemble, *extra)
    return (ensembles, errors[0] if errors else None, ensembles.mean(0)), not_finite


def select_by_errors(
    text: Tensor, domains: Tensor
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], Tensor]:
    (ensembles, errors, centre), not_finite = ensemble(text, domains, with_errors=True)
    assert errors is not None
    return (*select(ensembles, errors, centre, None, text.dtype), centre), not_finite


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
