"""Confidence intervals and tests. Every domain weighs the same, whatever its size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_Z = float(stats.norm.ppf(0.975))


class Estimate(NamedTuple):
    """In percent, with the ends of a 95% interval."""

    value: float
    low: float
    high: float


def accuracy(hits: Sequence[np.ndarray]) -> Estimate:
    """The mean accuracy of domains, each given as bool [n].

    One domain gets Wilson's interval. Several are joined by adding the squared distances to
    their ends (Zou and Donner's MOVER), which stays sensible when a domain is at 100%.
    """
    tests = [stats.binomtest(int(domain.sum()), len(domain)) for domain in hits]
    shares = np.array([test.statistic for test in tests])
    lows, highs = np.array([test.proportion_ci(method="wilson") for test in tests]).T
    below, above = (np.linalg.norm(ends - shares) / len(hits) for ends in (lows, highs))
    mean = shares.mean()
    return Estimate(
        *(100 * float(np.clip(end, 0, 1)) for end in (mean, mean - below, mean + above))
    )


def gain(hits: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> Estimate:
    """How far `hits` lies above `baseline` on the same images, which pairing makes far surer."""
    images = np.array([len(domain) for domain in hits])
    wins = np.array([np.sum(ours & ~theirs) for ours, theirs in zip(hits, baseline, strict=True)])
    losses = np.array([np.sum(~ours & theirs) for ours, theirs in zip(hits, baseline, strict=True)])
    # Bonett and Price's extra win and loss: few disagreements do not mean certainty.
    won, lost = (wins + 1) / (images + 2), (losses + 1) / (images + 2)
    variance = (won + lost - (won - lost) ** 2) / (images + 2)
    mean, reach = np.mean((wins - losses) / images), _Z * np.sqrt(variance.sum()) / len(hits)
    return Estimate(*(100 * float(end) for end in (mean, mean - reach, mean + reach)))


def wilcoxon(scores: np.ndarray, baseline: np.ndarray | float) -> float:
    """The two-sided p of the signed-rank test on paired draws; 1 where none differs."""
    differences = np.round(scores - baseline, 9)  # equal accuracies can differ in the last bit
    return float(stats.wilcoxon(differences).pvalue) if differences.any() else 1.0


def separation(higher: np.ndarray, lower: np.ndarray) -> float | None:
    """d': the gap between two means in pooled standard deviations, if there is any spread."""
    spread = np.sqrt((higher.var() + lower.var()) / 2)
    return float((higher.mean() - lower.mean()) / spread) if spread else None
