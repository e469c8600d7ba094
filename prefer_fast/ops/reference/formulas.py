"""The formulas of selection, in the precision of their arguments.

`text` is [C, F] and `domains` is [C, D, F].
"""

import torch
from torch import Tensor

from prefer_fast.choices import Score
from prefer_kernels.weights import NOISE_CEILING


def variance(domains: Tensor) -> Tensor:
    """The sample variance over domains, [C, F]; zero where there is one domain."""
    correction = min(domains.shape[1] - 1, 1)
    if not domains.is_cpu:
        return domains.var(1, correction=correction)
    # On a CPU, `var` across a middle dimension takes twice as long as two passes.
    deviations = domains - domains.mean(1, keepdim=True)
    return deviations.square().sum(1) / (domains.shape[1] - correction)


def standard_error(domains: Tensor) -> Tensor:
    return (variance(domains) / domains.shape[1]).sqrt()


def above_noise(signal: Tensor, errors: Tensor) -> Tensor:
    """`stable`'s mask, from centred ensembles and their standard errors, both [C, F].

    Look-alike classes differ by less than their domains do, and need the ceiling to stay apart.
    """
    typical = torch.linalg.vector_norm(signal, dim=1, keepdim=True) / signal.shape[1] ** 0.5
    return signal.abs() > errors.minimum(NOISE_CEILING * typical)


def ensemble(text: Tensor, domains: Tensor) -> Tensor:
    return torch.nn.functional.normalize(text + domains.sum(1), dim=1)


def scores(text: Tensor, domains: Tensor, score: Score = "combined") -> Tensor:
    if score == "similarity":
        return text * domains.sum(1)
    steadiness = (-variance(domains)).exp()
    return steadiness if score == "variance" else text * domains.sum(1) * steadiness


def chord_counts(curves: Tensor) -> Tensor:
    """The 1-based position, [C], at which each descending curve lies farthest below its chord."""
    channels = curves.shape[1]
    drop = curves[:, :1] - curves
    gaps = drop * (channels - 1) - drop[:, -1:] * torch.arange(channels, device=curves.device)
    return torch.where(drop[:, -1] == 0, channels, gaps.argmax(1) + 1)


def best_channels(merit: Tensor, counts: Tensor | int | None = None) -> Tensor:
    """The mask of each class's `counts` best channels; the chord rule counts where None."""
    curves, order = merit.sort(dim=1, descending=True, stable=True)
    if counts is None:
        counts = chord_counts(curves)
    ranks = torch.arange(merit.shape[1], device=merit.device)
    kept = ranks < (counts[:, None] if isinstance(counts, Tensor) else counts)
    return torch.zeros_like(merit, dtype=torch.bool).scatter(1, order, kept.expand_as(order))
