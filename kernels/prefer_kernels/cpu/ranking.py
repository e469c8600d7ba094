"""Keep each image's k best classes, and its softmax, while the logits stream past.

The k best are a heap of int64 keys with the worst at its root. A key has the logit in its high half
and the class, inverted, in its low half, so ties go to the lower class and NaN comes first.
A partial softmax is a peak (an unscaled logit) and a total: the sum of exp(scale * (logit - peak)).
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from prefer_kernels.cpu.compiling import (
    Doubles3,
    Floats1,
    Floats2,
    Kernel,
    Longs2,
    Longs3,
    helper,
    inlined,
)
from prefer_kernels.cpu.rows import float_bits, from_bits, scratch
from prefer_kernels.cpu.simd import (
    LANES,
    exp2,
    first_lanes,
    floats,
    lanes_above,
    largest,
    load,
    lowest_set_bit,
    store,
    total,
)

NO_KEY = -(2**63)  # below every real key
_INT32_MAX = 2**31 - 1
# The peak of nothing. Minus infinity would turn the difference of two such peaks into NaN.
_LOWEST = -3.0e38
BITS = 1 / math.log(2)


class Leaders(NamedTuple):
    """What one thread knows of each of n images so far."""

    keys: np.ndarray  # int64 [n, k]
    floors: np.ndarray  # float32 [n]: the kth best logit, or NaN while there are fewer
    peaks: np.ndarray  # float32 [n]
    totals: np.ndarray  # float32 [n, LANES]: a total for each lane
    spare: np.ndarray  # float32 [1, LANES]
    rate: np.float32  # the scale, in bits


@register_jitable
def no_leaders(keys: np.ndarray, scale: float) -> Leaders:
    count = len(keys)
    keys.fill(NO_KEY)
    floors, peaks = np.empty(count, np.float32), np.empty(count, np.float32)
    floors.fill(np.nan)
    peaks.fill(_LOWEST)
    totals, spare = scratch(count, LANES, np.float32), scratch(1, LANES, np.float32)
    return Leaders(keys, floors, peaks, totals, spare, np.float32(scale * BITS))


@inlined
def make_key(logit: np.float32, own: int) -> int:
    bits = int(np.int64(float_bits(logit))) if logit == logit else _INT32_MAX
    return (-(bits & _INT32_MAX) if bits < 0 else bits) << 32 | own ^ _INT32_MAX


@inlined
def key_logit(key: int) -> np.float32:
    """NaN for NO_KEY."""
    ordinal = key >> 32
    if key == NO_KEY:
        return np.float32(np.nan)
    return from_bits(-ordinal | 2**31 if ordinal < 0 else ordinal)


@helper
def _replace_root(heap: np.ndarray, size: int, key: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and heap[child + 1] < heap[child]
        if heap[child] >= key:
            break
        heap[place], place = heap[child], child
    heap[place] = key


@inlined
def offer(heap: np.ndarray, key: int) -> None:
    if key > heap[0]:
        _replace_root(heap, len(heap), key)


@inlined
def real_lanes(count: int) -> int:
    return -1 if count == 64 else (1 << count) - 1


@inlined
def absorb(
    leaders: Leaders, row: int, logits: Any, bounds: Any, first: int, count: int
) -> tuple[int, Any]:
    """Take in a vector of logits for `count` classes from `first`, each right to within `bounds`.

    The leaders hold the highest lower bounds. Returns a bit for each class that may be among the
    k best, and the classes' terms of the total.
    """
    keys, floors, peaks, totals, spare, rate = leaders
    if count < LANES:
        logits = first_lanes(logits, count)
    sums = load(totals, row * LANES)
    contenders = lanes_above(logits + bounds, floors[row]) & real_lanes(count)
    if contenders:
        lanes = lanes_above(logits - bounds, floors[row]) & contenders
        store(spare, 0, logits - bounds)
        while lanes:
            lane, lanes = lowest_set_bit(lanes), lanes & (lanes - 1)
            offer(keys[row], make_key(spare[0, lane], first + lane))
        floors[row] = key_logit(keys[row, 0])
        if lanes_above(logits, peaks[row]):
            peak = max(peaks[row], largest(logits))
            sums = sums * exp2(floats(peaks[row] - peak) * rate)
            peaks[row] = peak
    terms = exp2((logits - peaks[row]) * rate)
    store(totals, row * LANES, sums + terms)
    return contenders, terms


@helper
def store_partials(leaders: Leaders, partials: np.ndarray) -> None:
    """Put each image's peak and total in `partials` [n, 2]."""
    for row in range(len(partials)):
        partials[row, 0] = leaders.peaks[row]
        partials[row, 1] = total(load(leaders.totals, row * LANES))


@helper
def merge(keys: np.ndarray, partials: np.ndarray, row: int, scale: float) -> None:
    """Merge one image's `keys` [P, n, k] and `partials` [P, n, 2] into those of the first part."""
    for part in range(1, len(keys)):
        for rank in range(keys.shape[2]):
            offer(keys[0, row], keys[part, row, rank])
        peak = max(partials[0, row, 0], partials[part, row, 0])
        earlier = partials[0, row, 1] * np.exp(scale * (partials[0, row, 0] - peak))
        later = partials[part, row, 1] * np.exp(scale * (partials[part, row, 0] - peak))
        partials[0, row, 0], partials[0, row, 1] = peak, earlier + later


def empty_parts(parts: int, batch: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Keys and partial softmaxes for `parts` threads that each take some of the classes."""
    return np.empty((parts, batch, k), np.int64), np.empty((parts, batch, 2))


class Answer:
    """Indices, scaled logits, probabilities [B, k] and log normalisers [B], filled in by rows."""

    def __init__(self, batch: int, k: int, scale: float, bias: float | None) -> None:
        """With a `bias`, that is added to every logit, and probabilities are sigmoids."""
        self.options = scale, bias or 0.0, bias is not None
        self.arrays = (
            np.empty((batch, k), np.int64),
            np.empty((batch, k), np.float32),
            np.empty((batch, k), np.float32),
            np.empty(batch, np.float32),
        )

    def fill(
        self, first: int, keys: np.ndarray, partials: np.ndarray, centre_logits: np.ndarray
    ) -> None:
        finish_kernel(keys, partials, centre_logits, *self.options, first, *self.arrays)

    def tensors(self) -> list[Tensor]:
        return list(map(torch.from_numpy, self.arrays))


@Kernel
def finish_kernel(
    keys: Longs3,
    partials: Doubles3,
    centre_logits: Floats1,
    scale: float,
    bias: float,
    sigmoid: bool,
    first: int,
    indices: Longs2,
    logits: Floats2,
    probabilities: Floats2,
    normalisers: Floats1,
) -> None:
    for row in range(keys.shape[1]):
        merge(keys, partials, row, scale)
        heap, peak, summed = keys[0, row], partials[0, row, 0], partials[0, row, 1]
        common = centre_logits[row] * scale + bias
        normalisers[first + row] = peak * scale + np.log(summed) + common
        for rank in range(len(heap) - 1, -1, -1):
            key = heap[0]
            _replace_root(heap, rank, heap[rank])
            logit = key_logit(key) * scale + common
            share = np.exp((key_logit(key) - peak) * scale) / summed
            indices[first + row, rank] = key & _INT32_MAX ^ _INT32_MAX
            logits[first + row, rank] = logit
            probabilities[first + row, rank] = 1 / (1 + np.exp(-logit)) if sigmoid else share
