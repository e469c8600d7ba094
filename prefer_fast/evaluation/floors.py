"""Choosing the `min_score` below which an image gets no label."""

import math

import numpy as np

from prefer_fast.evaluation.findings import Record

_KEPT_WITHOUT_STRANGERS = 0.95
_STEPS = 1000  # a floor is rounded as a user would type it


def suggest_floor(known: np.ndarray, strangers: np.ndarray) -> float:
    """From top cosines [n]: the floor with the most known images kept plus strangers rejected.

    With no strangers, it is the highest that keeps 95%.
    """
    if not len(strangers):
        lowest_kept = np.quantile(known, 1 - _KEPT_WITHOUT_STRANGERS, method="lower")
        return math.floor(lowest_kept * _STEPS) / _STEPS
    floors = np.arange(1 - _STEPS, _STEPS) / _STEPS
    lost, rejected = (np.searchsorted(np.sort(s), floors) / len(s) for s in (known, strangers))
    best = np.flatnonzero(rejected - lost == np.max(rejected - lost))
    return float(floors[best[len(best) // 2]])


def describe_floor(
    floor: float, known: np.ndarray, right: np.ndarray, strangers: np.ndarray
) -> Record:
    """In percent. `right` is bool [n], for the `known` images."""
    kept = known >= floor

    def percent(flags: np.ndarray) -> float | None:
        return 100 * float(flags.mean()) if len(flags) else None

    return {
        "min_score": floor,
        "kept": percent(kept),
        "top1_of_kept": percent(right[kept]),
        "strangers_rejected": percent(strangers < floor),
    }
