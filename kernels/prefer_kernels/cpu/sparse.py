"""Exact logits of sparse weights, for a panel of LANES classes at a time.

The images are held as [blocks, F, SPARSE_IMAGES], so one load fetches a slot's channel for a block.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from prefer_kernels.cpu.compiling import helper
from prefer_kernels.cpu.rows import Stored, array_at, item_size, load_as, load_indices, scratch
from prefer_kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    SPARSE_CLASSES,
    SPARSE_IMAGES,
    WIDTH,
    at_most,
    prefetch,
    sparse_product,
    store,
    store_ints,
    transpose,
)

_AHEAD = 128  # classes


class SparseRoom(NamedTuple):
    """What `sparse_logits` works in. For dense weights it has no blocks and no slots."""

    blocks: np.ndarray  # float32 [blocks, F * SPARSE_IMAGES]
    channels: np.ndarray  # int32 [slots, LANES]
    values: np.ndarray  # float32 [slots, LANES]
    by_class: np.ndarray  # float32 [WIDTH, SPARSE_IMAGES]


@register_jitable
def sparse_room(images: np.ndarray, weights: Stored) -> SparseRoom:
    batch = len(images) if weights.slots else 0
    blocks = scratch(-(-batch // SPARSE_IMAGES), weights.channels * SPARSE_IMAGES, np.float32)
    for row in range(batch):
        for channel in range(weights.channels):
            place = channel * SPARSE_IMAGES + row % SPARSE_IMAGES
            blocks[row // SPARSE_IMAGES, place] = images[row, channel]
    channels, values = (
        scratch(weights.slots, LANES, np.int32),
        scratch(weights.slots, LANES, np.float32),
    )
    return SparseRoom(blocks, channels, values, scratch(WIDTH, SPARSE_IMAGES, np.float32))


@helper
def sparse_logits(
    weights: Stored, first: int, count: int, room: SparseRoom, logits: np.ndarray
) -> None:
    """Put `count` classes' logits, without their scales, in `logits` [whole blocks, LANES]."""
    blocks, channels, values, by_class = room
    _load_slots(weights, first, count, channels, values)
    for block in range(len(blocks)):
        for column in range(0, count, WIDTH):
            for lane in range(0, WIDTH, SPARSE_CLASSES):
                arguments = channels, values, weights.slots, column + lane, blocks[block]
                sparse_product(*arguments, by_class, lane * SPARSE_IMAGES)
            for image in range(0, SPARSE_IMAGES, WIDTH):
                to = (block * SPARSE_IMAGES + image) * LANES + column
                transpose(by_class, image, SPARSE_IMAGES, logits, to)


@helper
def _load_slots(
    weights: Stored, first: int, count: int, channels: np.ndarray, values: np.ndarray
) -> None:
    size = item_size(weights.kind)
    for slot in range(weights.slots):
        place = slot * weights.classes + first
        # Each slot is a stream of its own, and there are too many for the processor to follow.
        for at in range(0, LANES, CACHE_LINE // 2):
            prefetch(weights.values + (place + _AHEAD + at) * size)
            prefetch(weights.indices + (place + _AHEAD + at) * 2)
        store(values, slot * LANES, load_as(weights.values, weights.kind, place, count))
        # A caller may have overwritten the indices with anything.
        indices = at_most(load_indices(weights.indices + 2 * place, count), weights.channels - 1)
        store_ints(channels, slot * LANES, indices)
    if weights.mask:
        kept = array_at(weights.mask, weights.classes * weights.channels, np.uint8)
        for slot in range(weights.slots):
            for lane in range(count):
                if not kept[(first + lane) * weights.channels + channels[slot, lane]]:
                    values[slot, lane] = 0
