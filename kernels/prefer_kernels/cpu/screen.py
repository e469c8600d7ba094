"""The screen: weights rounded to bytes, in panels of LANES classes, that give estimated logits.

A panel is int32 [padded F / 4, LANES]: each number holds four channels of one class, plus 128. Its
terms are float32 [3, LANES]: each class's step, its length after rounding, and a bound on the
length of what rounding changed. Panels are made as they are needed, or kept for dense floats.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from prefer_kernels.cpu.compiling import Floats1, Floats3, Ints3, Kernel, helper
from prefer_kernels.cpu.products import into_columns, lay_out
from prefer_kernels.cpu.rows import (
    INT8,
    Stored,
    array_at,
    class_address,
    float_bits,
    item_size,
    padded,
    prefetch_class,
    scale_of,
    scratch,
    wide_dot,
    widen,
    widen_class,
)
from prefer_kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    ROUNDER,
    WIDTH,
    absolute,
    add_ints,
    aligned,
    floats,
    load,
    maximum,
    nearest,
    prefetch,
    root,
    store,
    store_ints,
    with_byte,
)
from prefer_kernels.threads import across_cores, even_spans, threads_for
from prefer_kernels.weights import ScreenCache

LEAST_CLASSES = 4096
LEAST_CLASSES_FOR_EACH_K = 512
# Rounding dense floats for one call repays itself from this many images.
_LEAST_BATCH_UNKEPT = 32
_CENTRE_SAMPLE = 256
# Room for float32's own rounding in a logit, as a share of the two lengths.
_FLOAT_ERROR = 2e-5
STEPS, LENGTHS, ERRORS = range(3)


class Screen(NamedTuple):
    # Dense floats are rounded less this, since what classes share would only add to the error.
    centre: Floats1  # [padded F]
    panels: Ints3  # one for each LANES classes, or none
    terms: Floats3


def screen_for(weights: Stored, cache: ScreenCache, batch: int, k: int) -> Screen | None:
    """None where it is faster to score every class."""
    if weights.mask or weights.classes < max(LEAST_CLASSES, LEAST_CLASSES_FOR_EACH_K * k):
        return None
    if weights.slots or weights.kind == INT8:
        return _without_panels(np.zeros(padded.py_func(weights.channels), np.float32))
    if not cache.keeps:
        return _without_panels(_centre.run(weights)) if batch >= _LEAST_BATCH_UNKEPT else None
    if cache.screen is None:
        cache.screen = _whole_screen(weights)
    return cache.screen


def _without_panels(centre: np.ndarray) -> Screen:
    return Screen(centre, np.empty((0, 0, 0), np.int32), np.empty((0, 0, 0), np.float32))


def _whole_screen(weights: Stored) -> Screen:
    centre, count = _centre.run(weights), -(-weights.classes // LANES)
    panels = aligned((count, len(centre) // 4, LANES), np.int32)
    screen = Screen(centre, panels, aligned((count, 3, LANES), np.float32))
    threads, fill = threads_for(weights.classes * weights.channels), partial(_fill.run, weights)
    across_cores(lambda run: fill(screen, run.start, run.stop), even_spans(count, threads), threads)
    return screen


@Kernel
def _centre(weights: Stored) -> np.ndarray:
    """The mean of a sample of the classes."""
    centre, row = scratch(2, padded(weights.channels), np.float32)
    for at in range(_CENTRE_SAMPLE):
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
    depth = weights.slots if weights.slots else 0 if weights.kind == INT8 else width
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
    if weights.slots:
        _round_sparse(weights, first, count, centre, room, panel, terms)
    elif weights.kind == INT8:
        _copy_int8(weights, first, count, room[0], panel, terms)
    else:
        _round_floats(weights, first, count, centre, room, panel, terms)
    if weights.scales:
        for lane in range(count):
            scale = scale_of(weights, first + lane)
            terms[STEPS, lane] *= scale
            terms[LENGTHS, lane] *= abs(scale)
            terms[ERRORS, lane] *= abs(scale)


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
            octets = array_at(np.int64(rows[lane - column].ctypes.data), len(levels), np.int8)
            squares = np.int32(0)
            for channel in range(len(levels)):
                level = levels[channel]
                octets[channel] = level ^ -128
                squares = np.int32(squares + level * level)
            terms[LENGTHS, lane] = squares
        into_columns(rows, panel, column)
    lengths = root(load(terms, LENGTHS * LANES))
    store(terms, STEPS * LANES, 1)
    store(terms, LENGTHS * LANES, lengths)
    store(terms, ERRORS * LANES, lengths * _FLOAT_ERROR)


@helper
def _round_sparse(
    weights: Stored,
    first: int,
    count: int,
    zeros: np.ndarray,
    room: tuple[np.ndarray, np.ndarray],
    panel: np.ndarray,
    terms: np.ndarray,
) -> None:
    rows, columns = room
    slots, classes, size = weights.slots, weights.classes, item_size(weights.kind)
    for slot in range(slots):
        # Each slot is a stream of its own, and there are too many for the processor to follow.
        ahead = slot * classes + first + 2 * LANES
        for at in range(0, LANES * size, CACHE_LINE):
            prefetch(weights.values + ahead * size + at)
        for at in range(0, LANES * 2, CACHE_LINE):
            prefetch(weights.indices + ahead * 2 + at)
        widen(weights.values, weights.kind, slot * classes + first, count, columns[slot])
    _round_columns(columns, zeros[:slots], terms)

    # Each level becomes an entry: the place of its byte in the panel, times 256, plus that byte.
    entries = array_at(np.int64(columns.ctypes.data), slots * LANES, np.uint32)
    highest, errors = rows[0], terms[ERRORS]
    store(highest, 0, -1)
    for slot in range(slots):
        indices = array_at(weights.indices + 2 * (slot * classes + first), count, np.uint16)
        levels = columns[slot]
        own = array_at(np.int64(levels.ctypes.data), count, np.uint32)
        for lane in range(count):
            channel, level = (
                min(np.int32(indices[lane]), np.int32(weights.channels - 1)),
                levels[lane],
            )
            # Channels out of order might repeat, and one byte cannot hold their sum.
            repeats = (np.float32(channel) <= highest[lane]) & (level != 0)
            errors[lane] = np.float32(np.inf) if repeats else errors[lane]
            highest[lane] = max(highest[lane], np.float32(channel))
            place = (channel >> 2) * (4 * LANES) + 4 * lane + (channel & 3)
            own[lane] = place << 8 | float_bits(level + np.float32(ROUNDER + 128)) & 255
    for at in range(len(panel)):
        store_ints(panel, at * LANES, 0x80808080)
    octets = array_at(np.int64(panel.ctypes.data), 4 * panel.size, np.uint8)
    # Backwards, so that the spare slots, which point at channel 0, never overwrite it.
    for slot in range(slots - 1, -1, -1):
        own = entries[slot * LANES :]
        for lane in range(count):
            octets[np.uint64(own[lane] >> 8)] = own[lane]
