"""The screen: an int8 copy of packed weights, from which a CPU estimates logits quickly."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from prefer_fast.ops import int8, onednn
from prefer_fast.ops.chunks import even_spans, spans
from prefer_fast.ops.copies import float_values
from prefer_fast.ops.torch_scoring import Weights, count_classes, some_classes
from prefer_fast.runtime.threads import across_cores, on_one_core

SLAB_CLASSES = 16_384
USUAL_ERROR = 0.009  # of an image's rounding, as a share of its length
_FLOAT_ERROR = 1e-4  # room for float32's own rounding in a product, likewise
_CACHED_ELEMENTS = 1 << 17  # float32s that stay in a core's cache through several passes


class Rounded(NamedTuple):
    """Rotated rows as int8 [N, F] times scales [N]."""

    levels: Tensor
    scales: Tensor
    lengths: Tensor  # [N], after rounding
    errors: Tensor  # [N], the length of what rounding changed


class Slab(NamedTuple):
    classes: slice
    weights: onednn.Int8Weights
    largest: np.ndarray  # [2]: of its classes' `sizes`


class Screen(NamedTuple):
    """The classes less their centre, since what they have in common would only add to the error."""

    centre: Tensor  # float32 [F]
    slabs: list[Slab]
    sizes: np.ndarray  # float32 [2, C]: each class's `lengths` and `errors`, as in `Rounded`
    # log2 of the variance of a class's error for a unit image: it is sampled in proportion.
    variances: np.ndarray  # float32 [C]
    least_variance: float
    draws: np.ndarray  # float32 [C]: log2 of a uniform random number, less `variances`


def rounded(rows: Tensor) -> Rounded:
    rows = int8.rotate(rows)
    levels, scales = int8.quantise(rows)
    # In units of a level, no square overflows or vanishes.
    whole = levels.float()
    errors = rows.div_(scales[:, None]).sub_(whole)
    return Rounded(levels, scales, *(vector_norm(part, dim=1) * scales for part in (whole, errors)))


def make_screen(weights: Weights, channels: int) -> Screen:
    def float_rows(classes: slice) -> Tensor:
        own = some_classes(weights, classes)
        rows, scales = float_values(own, channels), own[2]
        return rows if scales is None else rows.mul_(scales[:, None])

    def pack(classes: slice) -> onednn.Int8Weights:
        pieces = spans(classes.stop, _CACHED_ELEMENTS // channels, classes.start)
        parts = [rounded(float_rows(piece) - centre) for piece in pieces]
        levels, scales, lengths, errors = map(torch.cat, zip(*parts, strict=True))
        sizes[:, classes] = lengths.numpy(), errors.numpy()
        return onednn.Int8Weights(levels, scales)

    count = count_classes(weights)
    centre = on_one_core(lambda: float_rows(slice(0, count, max(1, count // 256))).mean(0))
    sizes = np.empty((2, count), np.float32)
    runs = even_spans(count, 2 * math.ceil(count / 2 / SLAB_CLASSES))  # that two threads can halve
    packed = across_cores(pack, runs)
    # Estimates are held relative to the largest, so the longest class adds to every one's rounding.
    sizes[1] += _FLOAT_ERROR * (
        sizes[0] + sizes[0].max() / 100 + float(vector_norm(centre.double()))
    )
    slabs = [Slab(run, own, sizes[:, run].max(1)) for run, own in zip(runs, packed, strict=True)]
    with np.errstate(all="ignore"):
        variances = 2 * np.log2(np.hypot(USUAL_ERROR * sizes[0], sizes[1])) - math.log2(channels)
        least = (
            float(np.quantile(variances, 0.99, method="higher")) - 3
        )  # outliers aside, an eighth
        variances = variances.clip(least)
        draws = np.log2(1 - np.random.default_rng(0).random(count, np.float32)) - variances
    return Screen(centre, slabs, sizes, variances, least, draws)
