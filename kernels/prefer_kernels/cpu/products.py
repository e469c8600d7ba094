"""Exact logits, in float32, for a panel of LANES classes at a time.

A panel is held as [F, LANES], so that one vector has a channel of every class, and several images
share each load. Laying it out costs as much as scoring a few images, so those take each class as it
is stored. Either way, equal classes get equal logits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from prefer_kernels.cpu.compiling import helper
from prefer_kernels.cpu.rows import (
    Stored,
    class_address,
    dot,
    prefetch_class,
    scale_of,
    scratch,
    sparse_dot,
    widen_class,
)
from prefer_kernels.cpu.simd import (
    CACHE_LINE,
    F32,
    I32,
    LANES,
    WIDTH,
    dot_bytes,
    multiply_add,
    tile_product,
    transpose,
)

TILE_ROWS = 6
# Rough costs in cycles, for each class and 512 channels.
_DOT_CYCLES, _LAYOUT_CYCLES, _PRODUCT_CYCLES = 40, 100, 256 // WIDTH


def _panel_product(element: Any, step: Callable[..., Any]) -> Callable[..., None]:
    tall, pair, single = (tile_product(element, step, height) for height in (TILE_ROWS, 2, 1))

    @helper
    def product(rows: np.ndarray, panel: np.ndarray, out: np.ndarray, ahead: int, end: int) -> int:
        """Put `rows` [n, depth] times `panel` [depth, LANES] in `out` [n, LANES].

        Meanwhile it prefetches the addresses from `ahead` to `end`, and returns how far it got.
        """
        (count, stride), depth, row = rows.shape, len(panel), 0
        while row < count:
            start = ahead if ahead < end else np.int64(panel.ctypes.data)
            arguments = rows, row * stride, stride, panel, depth, out, row * LANES, start
            if count - row >= TILE_ROWS:
                tall(*arguments)
                row += TILE_ROWS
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
    each = _DOT_CYCLES + min(batch * _DOT_CYCLES, _LAYOUT_CYCLES + batch * _PRODUCT_CYCLES)
    return each * weights.classes * max(weights.channels, 128) / 512


@register_jitable
def room_for_logits(images: np.ndarray, weights: Stored) -> tuple[np.ndarray, ...]:
    """The last arguments of `panel_logits`. The panel is empty where it would not repay itself."""
    (batch, width), classes = images.shape, min(weights.classes, LANES)
    by_panel = classes * _LAYOUT_CYCLES + LANES * batch * _PRODUCT_CYCLES
    depth = width if by_panel < classes * batch * _DOT_CYCLES else 0
    rows = scratch(WIDTH if depth else 1, width, np.float32)
    return rows, scratch(depth, LANES, np.float32), scratch(batch, LANES, np.float32)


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
def class_logits(
    weights: Stored, own: int, images: np.ndarray, row: np.ndarray, logits: np.ndarray, lane: int
) -> None:
    """Put one class's logits for `images` [n, padded F] in a lane of `logits` [n, LANES]."""
    scale = scale_of(weights, own)
    if weights.slots and not weights.mask and len(images) == 1:
        logits[0, lane] = sparse_dot(weights, own, images[0]) * scale
        return
    widen_class(weights, own, row)
    for image in range(len(images)):
        logits[image, lane] = dot(row, images[image]) * scale


@helper
def panel_logits(
    images: np.ndarray,
    weights: Stored,
    first: int,
    count: int,
    rows: np.ndarray,
    panel: np.ndarray,
    logits: np.ndarray,
) -> None:
    """Put the logits of `count` classes in `logits` [n, LANES], by way of `panel` unless empty."""
    if len(panel) == 0:
        for lane in range(count):
            prefetch_class(weights, first + lane + 8)
            class_logits(weights, first + lane, images, rows[0], logits, lane)
        return
    lay_out(weights, first, count, rows, panel)
    ahead, end = class_address(weights, first + LANES), class_address(weights, first + 2 * LANES)
    float_product(images, panel, logits, ahead, 0 if weights.slots else end)
    if weights.scales:
        for image in range(len(images)):
            for lane in range(count):
                logits[image, lane] *= scale_of(weights, first + lane)
