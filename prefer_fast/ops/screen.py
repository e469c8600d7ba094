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

SLAB_CLASSES = 10_240
USUAL_ERROR = 0.009  # of an image's rounding, as a share of its length
_FLOAT_ERROR = 1e-4  # room for float32's own rounding in a product, likewise
_CACHED_ELEMENTS = 1 << 17  # float32s that stay in a core's cache through several passes


class Rounded(NamedTuple):
    """Rotated rows as whole numbers [N, F] times scales [N], both float32."""

    levels: np.ndarray
    scales: np.ndarray
    sizes: np.ndarray  # [2, N]: the length after rounding, and that of what rounding changed


class Slab(NamedTuple):
    classes: slice
    weights: onednn.Int8Weights


class Screen(NamedTuple):
    """The classes less their centre, since what they have in common would only add to the error."""

    centre: Tensor  # float32 [F]
    slabs: list[Slab]
    sizes: np.ndarray  # float32 [2, C]: as in `Rounded`
    largest: np.ndarray  # [slabs, 2]: of each slab's `sizes`
    # log2 of the variance of a class's error for a unit image: it is sampled in proportion.
    variances: np.ndarray  # float32 [C]
    least_variance: float
    draws: np.ndarray  # float32 [C]: log2 of a uniform random number, less `variances`
    # Sparse values and indices as [C, S]. As stored, every slot of a class is a cache miss.
    slots: tuple[Tensor, ...]


def rounded(rows: Tensor) -> Rounded:
    """In NumPy, whose small operations take a third of torch's time."""
    rotated = int8.rotate(rows).numpy()
    scales = np.maximum(np.abs(rotated).max(1) / int8.LEVELS, int8.LEAST_STEP)
    # In units of a level, no square overflows or vanishes.
    levels, errors = parts = np.empty((2, *rotated.shape), np.float32)
    np.rint(np.divide(rotated, scales[:, None], out=errors), out=levels)
    errors -= levels
    return Rounded(levels, scales, np.sqrt(np.vecdot(parts, parts)) * scales)


def make_screen(weights: Weights, channels: int) -> Screen:
    def float_rows(classes: slice) -> Tensor:
        own = some_classes(weights, classes)
        rows, scales = float_values(own, channels), own[2]
        return rows if scales is None else rows.mul_(scales[:, None])

    @np.errstate(all="ignore")
    def pack(classes: slice) -> onednn.Int8Weights:
        levels, scales = [], []
        for piece in spans(classes.stop, _CACHED_ELEMENTS // channels, classes.start):
            own_levels, own_scales, sizes[:, piece] = rounded(float_rows(piece) - centre)
            levels.append(own_levels.astype(np.int8))
            scales.append(own_scales)
        return onednn.Int8Weights(*(torch.from_numpy(np.concatenate(p)) for p in (levels, scales)))

    count = count_classes(weights)
    centre = on_one_core(lambda: float_rows(slice(0, count, max(1, count // 256))).mean(0))
    sizes = np.empty((2, count), np.float32)
    runs = even_spans(count, math.ceil(count / SLAB_CLASSES))
    packed = across_cores(pack, runs)
    # Room for float32's rounding, of a class's own logit and of those that it is compared with.
    sizes[1] += _FLOAT_ERROR * (
        sizes[0] + sizes[0].max() / 100 + float(vector_norm(centre.double()))
    )
    slabs = list(map(Slab, runs, packed))
    largest = np.stack([sizes[:, run].max(1) for run in runs])
    with np.errstate(all="ignore"):
        variances = 2 * np.log2(np.hypot(USUAL_ERROR * sizes[0], sizes[1])) - math.log2(channels)
        least = (
            float(np.quantile(variances, 0.99, method="higher")) - 3
        )  # outliers aside, an eighth
        variances = variances.clip(least)
        draws = np.log2(1 - np.random.default_rng(0).random(count, np.float32)) - variances
    sparse = [] if weights[1] is None else [weights[0], weights[1]]
    slots = across_cores(lambda part: part.T.clone(memory_format=torch.contiguous_format), sparse)
    return Screen(centre, slabs, sizes, largest, variances, least, draws, tuple(slots))
