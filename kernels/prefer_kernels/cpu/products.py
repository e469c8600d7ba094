"""Exact logits, in float32, for a panel of LANES classes at a time.

A panel is held as [F, LANES], so that one vector has a channel of every class, and several images
share each load. Laying it out costs as much as scoring a few images, so those take each class as it
is stored. Either way, equal classes get equal logits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from prefer_kernels.cpu.compiling import helper
from prefer_kernels.cpu.rows import (
    FLOAT32,
    Stored,
    address_of,
    class_address,
    class_dot,
    dot,
    load_as,
    prefetch_class,
    scratch,
    widen_class,
)
from prefer_kernels.cpu.simd import (
    CACHE_LINE,
    F32,
    I32,
    LANES,
    SPARSE_IMAGES,
    WIDTH,
    dot_bytes,
    load,
    multiply_add,
    store,
    tile_product,
    transpose,
)
from prefer_kernels.cpu.sparse import SparseRoom, sparse_logits, sparse_room

TILE_ROWS = 6
# Rough costs in cycles, for each class and 512 channels.
_DOT_CYCLES, _LAYOUT_CYCLES, _PRODUCT_CYCLES = 40, 100, 256 // WIDTH


def _panel_product(element: Any, step: Callable[..., Any]) -> Callable[..., None]:
    tall, half, pair, single = (tile_product(element, step, rows) for rows in (TILE_ROWS, 4, 2, 1))

    @helper
    def product(rows: np.ndarray, panel: np.ndarray, out: np.ndarray, ahead: int, end: int) -> int:
        """Put `rows` [n, depth] times `panel` [depth, LANES] in `out` [n, LANES].

        Meanwhile it prefetches the addresses from `ahead` to `end`, and returns how far it got.
        """
        (count, stride), depth, row = rows.shape, len(panel), 0
        while row < count:
            start = ahead if ahead < end else address_of(panel)
            arguments = rows, row * stride, stride, panel, depth, out, row * LANES, start
            if count - row >= TILE_ROWS:
                tall(*arguments)
                row += TILE_ROWS
            elif count - row >= 4:
                half(*arguments)
                row += 4
            elif count - row >= 2:
                pair(*arguments)
                row += 2
            else:
                single(*arguments)
                row += 1
            ahead += depth * CACHE_LINE
        return ahead

    return product  # type: ignore[return-value]


float_product = _panel_product(F32, multiply_add)
# Each int32 holds four channels: signed bytes in the rows, and unsigned ones in the panel.
byte_product = _panel_product(I32, dot_bytes)


def exact_cycles(batch: int, weights: Stored) -> float:
    """About what `panel_logits` costs one core, for all classes."""
    if weights.slots:
        return weights.classes * (2 * weights.slots + 30) * -(-batch // SPARSE_IMAGES)
    each = _DOT_CYCLES + min(batch * _DOT_CYCLES, _LAYOUT_CYCLES + batch * _PRODUCT_CYCLES)
    return each * weights.classes * max(weights.channels, 128) / 512


class Room(NamedTuple):
    """What `panel_logits` works in, for n images."""

    rows: np.ndarray  # float32 [WIDTH, padded F]
    panel: np.ndarray  # float32 [padded F, LANES], or empty where it would not repay itself
    sparse: SparseRoom
    logits: np.ndarray  # float32 [n or more, LANES]


@register_jitable
def room_for_logits(images: np.ndarray, weights: Stored) -> Room:
    (batch, width), classes = images.shape, min(weights.classes, LANES)
    by_panel = classes * _LAYOUT_CYCLES + LANES * batch * _PRODUCT_CYCLES
    depth = width if by_panel < classes * batch * _DOT_CYCLES and not weights.slots else 0
    return Room(
        scratch(WIDTH if depth else 1, width, np.float32),
        scratch(depth, LANES, np.float32),
        sparse_room(images, weights),
        scratch(batch + SPARSE_IMAGES, LANES, np.float32),
    )


@helper
def into_columns(rows: np.ndarray, panel: np.ndarray, column: int) -> None:
    """Copy `rows` [WIDTH, depth] into the columns of `panel` [depth, LANES] from `column`."""
    for at in range(0, len(panel), WIDTH):
        transpose(rows, at, rows.shape[1], panel, at * LANES + column)


@helper
def lay_out(weights: Stored, first: int, count: int, rows: np.ndarray, panel: np.ndarray) -> None:
    """Put `count` classes in `panel` [padded F, LANES], by way of `rows` [WIDTH, padded F]."""
    for column in range(0, count, WIDTH):
        for row in range(min(WIDTH, count - column)):
            prefetch_class(weights, first + column + row + WIDTH)
            widen_class(weights, first + column + row, rows[row])
        into_columns(rows, panel, column)


@helper
def panel_logits(images: np.ndarray, weights: Stored, first: int, count: int, room: Room) -> None:
    """Put the logits of `count` classes from `first` in `room.logits`."""
    rows, panel, sparse, logits = room
    if weights.slots:
        sparse_logits(weights, first, count, sparse, logits)
    elif len(panel):
        lay_out(weights, first, count, rows, panel)
        ahead = class_address(weights, first + LANES)
        float_product(images, panel, logits, ahead, class_address(weights, first + 2 * LANES))
    else:
        for lane in range(count):
            prefetch_class(weights, first + lane + 8)
            if len(images) == 1 and not weights.mask:
                logits[0, lane] = class_dot(weights, first + lane, images[0])
                continue
            widen_class(weights, first + lane, rows[0])
            for image in range(len(images)):
                logits[image, lane] = dot(rows[0], images[image])
    if weights.scales:
        scales = load_as(weights.scales, FLOAT32, first, count)
        for image in range(len(images)):
            store(logits, image * LANES, load(logits, image * LANES) * scales)
