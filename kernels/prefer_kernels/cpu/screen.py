"""The screen: weights rounded to bytes, in panels of LANES classes, that give estimated logits.

A panel is int32 [padded F / 4, LANES]: each number holds four channels of one class, plus 128. Its
terms are float32 [3, LANES]: each class's step, its length after rounding, and a bound on the
length of what rounding changed. Panels are made as they are needed, or kept for floats.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from prefer_kernels.cpu.compiling import Floats1, Floats3, Ints3, Kernel, helper
from prefer_kernels.cpu.products import into_columns, lay_out
from prefer_kernels.cpu.rows import (
    FLOAT32,
    INT8,
    Stored,
    address_of,
    array_at,
    class_address,
    load_as,
    padded,
    prefetch_class,
    scratch,
    wide_dot,
    widen_class,
)
from prefer_kernels.cpu.simd import (
    LANES,
    WIDTH,
    absolute,
    add_ints,
    aligned,
    floats,
    load,
    maximum,
    nearest,
    root,
    store,
    store_ints,
    with_byte,
)
from prefer_kernels.threads import across_cores, even_spans, threads_for
from prefer_kernels.weights import ScreenCache

LEAST_CLASSES = 4096
LEAST_CLASSES_FOR_EACH_K = 512
# Making the panels for one call repays itself from this many images.
_LEAST_BATCH_INT8, _LEAST_BATCH_UNKEPT = 2, 32
_CENTRE_SAMPLE = 256
# Room for float32's own rounding in a logit, as a share of the two lengths.
_FLOAT_ERROR = 2e-5
STEPS, LENGTHS, ERRORS = range(3)


class Screen(NamedTuple):
    # Floats are rounded less this, since what classes share would only add to the error.
    centre: Floats1  # [padded F]
    panels: Ints3  # one for each LANES classes, or none
    terms: Floats3


def screen_for(weights: Stored, cache: ScreenCache, batch: int, k: int) -> Screen | None:
    """None where it is faster to score every class."""
    is_small = weights.classes < max(LEAST_CLASSES, LEAST_CLASSES_FOR_EACH_K * k)
    if is_small or weights.mask or weights.slots:
        return None
    if weights.kind == INT8 or not cache.keeps:
        least = _LEAST_BATCH_INT8 if weights.kind == INT8 else _LEAST_BATCH_UNKEPT
        return _without_panels(_centre(weights)) if batch >= least else None
    if cache.screen is None:
        cache.screen = _whole_screen(weights)
    return cache.screen


def _without_panels(centre: np.ndarray) -> Screen:
    return Screen(centre, np.empty((0, 0, 0), np.int32), np.empty((0, 0, 0), np.float32))


def _whole_screen(weights: Stored) -> Screen:
    centre, count = _centre(weights), -(-weights.classes // LANES)
    panels = aligned((count, len(centre) // 4, LANES), np.int32)
    screen = Screen(centre, panels, aligned((count, 3, LANES), np.float32))
    threads, fill = threads_for(weights.classes * weights.channels), partial(_fill, weights)
    across_cores(lambda run: fill(screen, run.start, run.stop), even_spans(count, threads), threads)
    return screen


@Kernel
def _centre(weights: Stored) -> np.ndarray:
    """The mean of a sample of the classes. int8 ones are not rounded again, so theirs is zero."""
    room = scratch(2, padded(weights.channels), np.float32)
    centre, row = room[0], room[1]
    for at in range(0 if weights.kind == INT8 else _CENTRE_SAMPLE):
        widen_class(weights, at * weights.classes // _CENTRE_SAMPLE, row)
        for channel in range(len(row)):
            centre[channel] += row[channel] * np.float32(1 / _CENTRE_SAMPLE)
    return centre


@Kernel
def _fill(weights: Stored, screen: Screen, start: int, stop: int) -> None:
    room = room_for_rounding(weights, False)
    for at in range(start, stop):
        count = min(LANES, weights.classes - at * LANES)
        _round_floats(
            weights, at * LANES, count, screen.centre, room, screen.panels[at], screen.terms[at]
        )


@register_jitable
def room_for_rounding(weights: Stored, kept: bool) -> tuple[np.ndarray, np.ndarray]:
    """What `round_panel` works in, which is nothing where the panels are `kept`."""
    width = 0 if kept else padded(weights.channels)
    depth = 0 if weights.kind == INT8 else width
    return scratch(WIDTH, width, np.float32), scratch(depth, LANES, np.float32)


@helper
def round_panel(
    weights: Stored,
    first: int,
    count: int,
    centre: np.ndarray,
    room: tuple[np.ndarray, np.ndarray],
    panel: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Fill `panel` and `terms` with `count` classes from `first`. Other lanes may hold anything."""
    if weights.kind == INT8:
        _copy_int8(weights, first, count, room[0], panel, terms)
    else:
        _round_floats(weights, first, count, centre, room, panel, terms)


@helper
def _round_columns(columns: np.ndarray, centre: np.ndarray, terms: np.ndarray) -> None:
    """Turn each column of [n, LANES], less `centre` [n], into whole numbers of its own step."""
    peaks, squares, misses = floats(1e-30), floats(0), floats(0)
    for at in range(len(columns)):
        peaks = maximum(peaks, absolute(load(columns, at * LANES) - centre[at]))
    steps, per_step = peaks / 127, floats(127) / peaks
    for at in range(len(columns)):
        exact = (load(columns, at * LANES) - centre[at]) * per_step
        levels = nearest(exact)
        squares, misses = squares + levels * levels, misses + (exact - levels) * (exact - levels)
        store(columns, at * LANES, levels)
    lengths = root(squares) * steps
    slack = (lengths + np.sqrt(wide_dot(centre, centre))) * _FLOAT_ERROR
    store(terms, STEPS * LANES, steps)
    store(terms, LENGTHS * LANES, lengths)
    store(terms, ERRORS * LANES, root(misses) * steps + slack)


@helper
def _round_floats(
    weights: Stored,
    first: int,
    count: int,
    centre: np.ndarray,
    room: tuple[np.ndarray, np.ndarray],
    panel: np.ndarray,
    terms: np.ndarray,
) -> None:
    rows, columns = room
    lay_out(weights, first, count, rows, columns)
    _round_columns(columns, centre, terms)
    for at in range(len(panel)):
        quads = add_ints(0, 0)
        for place in range(4):
            quads = with_byte(quads, load(columns, (4 * at + place) * LANES), place)
        store_ints(panel, at * LANES, quads)


@helper
def _copy_int8(
    weights: Stored, first: int, count: int, rows: np.ndarray, panel: np.ndarray, terms: np.ndarray
) -> None:
    """These are whole numbers already, so they have only float32's error."""
    for column in range(0, count, WIDTH):
        for lane in range(column, min(column + WIDTH, count)):
            prefetch_class(weights, first + lane + WIDTH)
            levels = array_at(class_address(weights, first + lane), weights.channels, np.int8)
            octets = array_at(address_of(rows[lane - column]), len(levels), np.int8)
            squares = np.int32(0)
            for channel in range(len(levels)):
                level = levels[channel]
                octets[channel] = level ^ -128
                squares = np.int32(squares + level * level)
            terms[LENGTHS, lane] = squares
        into_columns(rows, panel, column)
    scales = load_as(weights.scales, FLOAT32, first, count)
    lengths = root(load(terms, LENGTHS * LANES)) * absolute(scales)
    store(terms, STEPS * LANES, scales)
    store(terms, LENGTHS * LANES, lengths)
    store(terms, ERRORS * LANES, lengths * _FLOAT_ERROR)
