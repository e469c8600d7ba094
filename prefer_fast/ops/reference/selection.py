"""Selection by the formulas, a chunk of classes at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from prefer_fast.choices import Score
from prefer_fast.ops.chunks import row_chunks
from prefer_fast.ops.inputs import all_finite
from prefer_fast.ops.reference import formulas


def _by_chunks(
    formula: Callable[[Tensor, Tensor], Tensor], text: Tensor, domains: Tensor
) -> Tensor:
    result = text.new_empty(text.shape, dtype=torch.float32)
    for rows in row_chunks(len(text), domains[0].numel(), text.device):
        result[rows] = formula(text[rows].float(), domains[rows].float())
    return result


def _not_finite(text: Tensor, domains: Tensor) -> Tensor:
    return ~(all_finite(text) & all_finite(domains))


def scores(text: Tensor, domains: Tensor, score: Score) -> tuple[Tensor, Tensor]:
    merit = _by_chunks(partial(formulas.scores, score=score), text, domains)
    return merit, _not_finite(text, domains)


def select_by_scores(
    text: Tensor, domains: Tensor, score: Score, budget: int | None
) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    merit, not_finite = scores(text, domains, score)
    return select(text, merit, None, budget, text.dtype), not_finite


def ensemble(
    text: Tensor, domains: Tensor, with_errors: bool
) -> tuple[tuple[Tensor, Tensor | None, Tensor], Tensor]:
    ensembles, errors = _by_chunks(formulas.ensemble, text, domains), None
    if with_errors:
        errors = _by_chunks(lambda _, chunk: formulas.standard_error(chunk), text, domains)
    return (ensembles, errors, ensembles.mean(0)), _not_finite(text, domains)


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
    budget: Tensor | int | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    mask = embeddings.new_empty(embeddings.shape, dtype=torch.bool)
    weights = torch.empty_like(mask, dtype=dtype)
    counts = mask.new_empty(len(mask), dtype=torch.int64)
    for rows in row_chunks(len(mask), mask.shape[1], mask.device):
        signal = embeddings[rows] if centre is None else embeddings[rows] - centre
        if centre is not None and budget is None:
            kept = formulas.above_noise(signal, evidence[rows])
        else:
            merit = evidence[rows] if centre is None else signal.abs()
            kept = formulas.best_channels(
                merit, budget[rows] if isinstance(budget, Tensor) else budget
            )
        mask[rows], weights[rows], counts[rows] = kept, signal.where(kept, 0), kept.sum(1)
    return mask, weights, counts
