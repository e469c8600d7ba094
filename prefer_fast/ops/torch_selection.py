"""The PyTorch back end of selection: the reference, a chunk of classes at a time.

Its functions mirror the launchers in `prefer_kernels.gpu`, whose docstrings give the shapes.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from prefer_fast.choices import Score
from prefer_fast.ops import reference
from prefer_fast.ops.chunks import row_chunks
from prefer_fast.ops.inputs import all_finite

_UNREDUCED = 0


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A new [C, F]. NumPy asks Linux for huge pages; small ones take longer to map than to fill."""
    if not like.is_cpu:
        return like.new_empty(like.shape, dtype=dtype)
    memory = np.empty((len(like), like.shape[1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(memory).view(dtype)


def _moments(text: Tensor, domains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sum and variance over domains, float32 [C, F], and whether an input was not finite."""
    classes, count, channels = domains.shape
    sums, squares = _empty(text, torch.float32), _empty(text, torch.float32)
    chunks = list(row_chunks(classes, count * channels, text.device))
    # One buffer for all chunks, since a new one's pages cost as much as the arithmetic.
    buffer = sums.new_empty(chunks[0].stop, count, channels)
    bags = torch.arange(len(buffer) * count, device=text.device).view(-1, count)

    def total(piece: Tensor) -> Tensor:
        # On a CPU this is over twice as fast as a sum across the middle dimension.
        return embedding_bag(bags[: len(piece)], piece.view(-1, channels), mode="sum")

    for rows in chunks:
        piece, scratch = domains[rows], buffer[: rows.stop - rows.start]
        if piece.dtype != torch.float32 or not piece.is_contiguous():
            piece = scratch.copy_(piece)
        sums[rows] = summed = total(piece)
        means = summed.div_(count)[:, None].expand_as(piece)
        # Unreduced, this loss is the squared difference in one pass.
        squares[rows] = total(torch.ops.aten.mse_loss.out(piece, means, _UNREDUCED, out=scratch))
    return sums, squares.div_(max(count - 1, 1)), ~(all_finite(text) & all_finite(sums))


def scores(text: Tensor, domains: Tensor, score: Score) -> tuple[Tensor, Tensor]:
    sums, variances, not_finite = _moments(text, domains)
    return reference.scores_of_moments(text.float(), sums, variances, score), not_finite


def select_by_scores(
    text: Tensor, domains: Tensor, score: Score, budget: int | None
) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    evidence, not_finite = scores(text, domains, score)
    return select(text, evidence, None, budget, text.dtype), not_finite


def ensemble(
    text: Tensor, domains: Tensor, with_errors: bool
) -> tuple[tuple[Tensor, Tensor | None, Tensor], Tensor]:
    sums, variances, not_finite = _moments(text, domains)
    ensembles = torch.nn.functional.normalize(sums.add_(text), dim=1, out=sums)
    errors = variances.div_(domains.shape[1]).sqrt_() if with_errors else None
    return (ensembles, errors, ensembles.mean(0)), not_finite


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
    mask, weights = _empty(embeddings, torch.bool), _empty(embeddings, dtype)
    kept = embeddings.new_empty(len(embeddings), dtype=torch.int64)
    for rows in row_chunks(len(embeddings), embeddings.shape[1], embeddings.device):
        signal = embeddings[rows] if centre is None else embeddings[rows] - centre
        if centre is not None and counts is None:
            mask[rows] = reference.above_noise(signal, evidence[rows])
        else:
            merit = evidence[rows] if centre is None else signal.abs()
            mask[rows] = _best_channels(
                merit, counts[rows] if isinstance(counts, Tensor) else counts
            )
        # Far faster on a CPU than `where`. Adding zero turns -0 into 0.
        flags = mask[rows].view(torch.uint8)
        weights[rows] = (signal * flags).add_(0)
        kept[rows] = flags.sum(1, dtype=torch.int16)
    return mask, weights, kept


def _best_channels(merit: Tensor, counts: Tensor | int | None) -> Tensor:
    """As the reference. NumPy's vectorised sort is far faster than one that tracks its indices."""
    if not merit.is_cpu:
        return reference.best_channels(merit, counts)
    ascending = torch.from_numpy(np.sort(merit.numpy()))
    if counts is None:
        counts = reference.chord_counts(ascending.flip(1))
    counts = torch.as_tensor(counts, device="cpu").expand(len(merit))
    channels = merit.shape[1]
    mask = merit >= ascending.gather(1, (channels - counts).clamp(max=channels - 1)[:, None])
    if (tied := mask.view(torch.uint8).sum(1, dtype=torch.int16) != counts).any():
        mask[tied] = reference.best_channels(merit[tied], counts[tied])
    return mask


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
