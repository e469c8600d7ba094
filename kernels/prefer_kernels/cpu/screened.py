"""Top-k by the screen: estimate every logit in bytes, then score exactly the classes that matter.

An estimate's error has a proven bound, so every class that might be among the k best is scored
again. The softmax's total comes from the estimates, and is corrected from a sample of classes that
are scored again too. docs/method.md has the formulas.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from prefer_kernels.cpu.blocks import each_span
from prefer_kernels.cpu.compiling import (
    Doubles3,
    Floats2,
    Floats3,
    Ints2,
    Ints3,
    Kernel,
    Longs3,
    helper,
    inlined,
)
from prefer_kernels.cpu.products import TILE_ROWS, byte_product
from prefer_kernels.cpu.ranking import (
    NO_KEY,
    absorb,
    empty_parts,
    key_logit,
    make_key,
    merge,
    no_leaders,
    offer,
    real_lanes,
    store_partials,
)
from prefer_kernels.cpu.rows import (
    Stored,
    address_of,
    array_at,
    class_address,
    class_dot,
    dot,
    prefetch_class,
    scale_of,
    scratch,
    wide_dot,
)
from prefer_kernels.cpu.screen import ERRORS, LENGTHS, STEPS, Screen, room_for_rounding, round_panel
from prefer_kernels.cpu.simd import (
    LANES,
    LARGEST_SIGNED,
    absolute,
    add_dots,
    add_ints,
    as_index,
    lanes_above,
    largest,
    load,
    load_ints,
    lowest_set_bit,
    maximum,
    nearest,
    store,
    to_floats,
    total,
)
from prefer_kernels.threads import across_cores, even_spans, threads_for

# At worst, the sample leaves this relative standard deviation in a probability.
SAMPLING_ERROR = 0.002
# With fewer, a few classes that round badly could speak for thousands that round well.
_LEAST_SAMPLE = 32
# An image's few huge channels would take all 8 bits, so they are split over this many more bytes.
_EXTRA_BYTES = 8
_TILE = 4 * TILE_ROWS  # images
_RESCORING_CYCLES = 30_000  # for an image


class Shortlists(NamedTuple):
    """For each of P parts of the classes and n images, the classes that may be scored again."""

    counts: Ints2  # [P, n]: the capacity where a list has overflowed
    classes: Ints3  # [P, n, capacity]
    estimates: Floats3
    bounds: Floats3


class Rounded(NamedTuple):
    """Images in whole steps. An extra byte is alone in a quad, at its channel's place."""

    quads: np.ndarray  # int32 [n, padded F / 4]: four signed bytes each
    extra_quads: np.ndarray  # int32 [n, _EXTRA_BYTES]
    extra_depths: np.ndarray  # int32 [n, _EXTRA_BYTES]: which of a panel's rows each one meets
    offsets: np.ndarray  # int32 [n]: takes out the 128 that was added to every weight
    steps: np.ndarray  # float32 [n]
    lengths: np.ndarray  # float32 [n]
    errors: np.ndarray  # float32 [n]: the length of what rounding changed


def _capacity(k: int) -> int:
    return 4096 + 96 * k


def shortlist_bytes(k: int) -> int:
    return 12 * _capacity(k)


def rank(
    images: np.ndarray, weights: Stored, screen: Screen, k: int, scale: float, spans: list[slice]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Keys and partial softmaxes as from `empty_parts`, and the images that they are not valid for.

    Those have NaN, or so many classes near the lead that it is faster to score them all.
    """
    batch, shape = len(images), (len(spans), len(images), _capacity(k))
    # One block, which the allocator keeps for the next call. Three would be unmapped each time.
    classes, estimates, bounds = np.empty((3, *shape), np.float32)
    lists = Shortlists(np.zeros(shape[:2], np.int32), classes.view(np.int32), estimates, bounds)
    keys, partials = empty_parts(len(spans), batch, k)
    shared = images, weights, screen, scale, keys, partials, lists
    each_span(partial(_scan, *shared), spans)
    threads = min(len(spans), threads_for(batch * _RESCORING_CYCLES))
    across_cores(
        lambda rows: _rescore(*shared, rows.start, rows.stop),
        even_spans(batch, threads),
        threads,
    )
    return keys, partials, np.flatnonzero(np.isnan(partials[0, :, 1]))


@inlined
def _draw(own: int) -> np.float32:
    """A class's fixed number from 0 to 1. Multiples of the golden ratio spread evenly."""
    return np.float32(np.int32(np.uint32(own * 2654435769) >> 8)) * np.float32(2**-24)


@inlined
def _effort(scale: float, channels: int) -> float:
    """Times a class's squared bound, this is the size of a sample of such classes.

    An error is about 1 / sqrt(2 F) of its bound, and n draws leave 1 / sqrt(n) of it in a total.
    """
    return (scale / SAMPLING_ERROR) ** 2 / (2 * channels)


@register_jitable
def _round_images(images: np.ndarray) -> Rounded:
    count, width = images.shape
    numbers = scratch(3, count, np.float32)
    rounded = Rounded(
        scratch(count, width // 4, np.int32),
        np.zeros((count, _EXTRA_BYTES), np.int32),
        np.zeros((count, _EXTRA_BYTES), np.int32),
        np.zeros(count, np.int32),
        numbers[0],
        numbers[1],
        numbers[2],
    )
    room = scratch(2, width, np.float32)
    for row in range(count):
        _round_image(images[row], rounded, row, room[0], room[1])
    return rounded


@helper
def _largest_at(sizes: np.ndarray) -> int:
    peaks = load(sizes, 0)
    for at in range(LANES, len(sizes), LANES):
        peaks = maximum(peaks, load(sizes, at))
    peak = largest(peaks)
    for at in range(0, len(sizes), LANES):
        equal = ~lanes_above(peak, load(sizes, at)) & real_lanes(LANES)
        if equal:
            return at + lowest_set_bit(equal)
    return 0


@helper
def _round_image(
    image: np.ndarray, rounded: Rounded, row: int, levels: np.ndarray, misses: np.ndarray
) -> None:
    # Each extra byte goes to the channel whose bytes would otherwise have the most to hold.
    sizes, channels = levels, rounded.extra_depths[row]
    for at in range(0, len(image), LANES):
        store(sizes, at, absolute(load(image, at)))
    for extra in range(_EXTRA_BYTES):
        channels[extra] = channel = _largest_at(sizes)
        octets = 1
        for earlier in range(extra + 1):
            octets += channels[earlier] == channel
        sizes[channel] = abs(image[channel]) / octets
    step = max(sizes[_largest_at(sizes)], np.float32(1e-30)) / np.float32(LARGEST_SIGNED)

    for at in range(0, len(image), LANES):
        exact = load(image, at) / step
        store(levels, at, nearest(exact))
        store(misses, at, exact - nearest(exact))
    rounded.steps[row], rounded.errors[row] = step, np.sqrt(dot(misses, misses)) * step
    rounded.lengths[row] = np.sqrt(wide_dot(image, image))
    if not np.isfinite(rounded.errors[row]):
        return
    summed = np.int32(0)
    for extra in range(_EXTRA_BYTES):
        channel = channels[extra]
        level = np.int32(min(max(levels[channel], -LARGEST_SIGNED), LARGEST_SIGNED))
        levels[channel] -= level
        summed += level
        rounded.extra_quads[row, extra] = (level & 255) << 8 * (channel & 3)
        channels[extra] = channel >> 2
    signed = array_at(address_of(rounded.quads[row]), len(image), np.int8)
    for channel in range(len(image)):
        signed[channel] = level = np.int32(levels[channel])
        summed += level
    rounded.offsets[row] = -128 * summed


@inlined
def _estimate(
    rounded: Rounded, row: int, products: Any, panel: np.ndarray, terms: np.ndarray
) -> tuple[Any, Any]:
    """An image's estimated logits for a panel, and the most that each can be wrong by."""
    for extra in range(_EXTRA_BYTES):
        columns = load_ints(panel, np.uint32(rounded.extra_depths[row, extra]) * LANES)
        products = add_dots(products, columns, rounded.extra_quads[row, extra])
    logits = to_floats(add_ints(products, rounded.offsets[row])) * load(terms, STEPS * LANES)
    # Cauchy-Schwarz, on x·w - x̂·ŵ = (x - x̂)·ŵ + x·(w - ŵ).
    bounds = load(terms, LENGTHS * LANES) * rounded.errors[row]
    bounds = bounds + load(terms, ERRORS * LANES) * rounded.lengths[row]
    return logits * rounded.steps[row], bounds


@inlined
def _list(
    lists: Shortlists,
    place: tuple[int, int],
    first: int,
    lanes: int,
    logits: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Add the classes in `lanes` to one part's list for one image."""
    part, row = place
    at = np.uint32(lists.counts[part, row])
    while lanes and at < lists.classes.shape[2]:
        lane, lanes = lowest_set_bit(lanes), lanes & (lanes - 1)
        lists.classes[part, row, at] = first + lane
        lists.estimates[part, row, at], lists.bounds[part, row, at] = logits[lane], bounds[lane]
        at = np.uint32(at + 1)
    lists.counts[part, row] = at


@Kernel
def _scan(
    images: Floats2,
    weights: Stored,
    screen: Screen,
    scale: float,
    keys: Longs3,
    partials: Doubles3,
    lists: Shortlists,
    part: int,
    start: int,
    stop: int,
) -> None:
    """Floors and totals only rise, so this lists every class that the final ones will want."""
    rounded, leaders = _round_images(images), no_leaders(keys[part], scale)
    batch, depth = rounded.quads.shape
    kept, effort = len(screen.panels) > 0, np.float32(_effort(scale, weights.channels))
    room = room_for_rounding(weights, kept)
    panel, terms = scratch(0 if kept else depth, LANES, np.int32), scratch(3, LANES, np.float32)
    products, draws = scratch(_TILE, LANES, np.int32), scratch(1, LANES, np.float32)[0]
    logits, bounds = scratch(_TILE, LANES, np.float32), scratch(_TILE, LANES, np.float32)
    wanted = np.empty(_TILE, np.int64)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        if kept:
            panel, terms = screen.panels[first // LANES], screen.terms[first // LANES]
            ahead = address_of(panel) + 4 * panel.size
            end = ahead + 4 * panel.size
        else:
            round_panel(weights, first, count, screen.centre, room, panel, terms)
            ahead = class_address(weights, first + LANES)
            end = class_address(weights, first + 2 * LANES)
        for lane in range(LANES):
            draws[lane] = _draw(first + lane)
        for top in range(0, batch, _TILE):
            rows = min(_TILE, batch - top)
            ahead = byte_product(rounded.quads[top : top + rows], panel, products, ahead, end)
            # In three loops, so that no branch has to wait for a long chain of arithmetic.
            for at in range(rows):
                own = load_ints(products, at * LANES)
                estimates, errors = _estimate(rounded, as_index(top + at), own, panel, terms)
                store(logits, at * LANES, estimates)
                store(bounds, at * LANES, errors)
            for at in range(rows):
                row, estimates = as_index(top + at), load(logits, at * LANES)
                errors = load(bounds, at * LANES)
                contenders, shares = absorb(leaders, row, estimates, errors, first, count)
                odds = shares * maximum(errors * errors * effort, _LEAST_SAMPLE)
                so_far = total(load(leaders.totals, (top + at) * LANES))
                wanted[at] = contenders | lanes_above(odds, load(draws, 0) * so_far)
            for at in range(rows):
                lanes = wanted[at] & real_lanes(count)
                if lanes:
                    _list(lists, (part, as_index(top + at)), first, lanes, logits[at], bounds[at])
    store_partials(leaders, partials[part])


@Kernel
def _rescore(
    images: Floats2,
    weights: Stored,
    screen: Screen,
    scale: float,
    keys: Longs3,
    partials: Doubles3,
    lists: Shortlists,
    start: int,
    stop: int,
) -> None:
    """Replace the estimates of the images from `start` by exact keys, and a corrected total."""
    parts, _, capacity = lists.classes.shape
    classes, numbers = (
        np.empty(parts * capacity, np.int32),
        np.empty((2, parts * capacity), np.float32),
    )
    effort = _effort(scale, weights.channels)
    for row in range(start, stop):
        merge(keys, partials, row, scale)
        floor, peak, estimated = (
            key_logit(keys[0, row, 0]),
            partials[0, row, 0],
            partials[0, row, 1],
        )
        count, overflowed = 0, False
        for part in range(parts):
            overflowed |= lists.counts[part, row] == capacity
            for at in range(lists.counts[part, row]):
                own, bound = lists.classes[part, row, at], lists.bounds[part, row, at]
                term = np.exp(np.float32((lists.estimates[part, row, at] - peak) * scale))
                chance = min(1, term / estimated * max(bound * bound * effort, _LEAST_SAMPLE))
                if not lists.estimates[part, row, at] + bound < floor:
                    chance = 1
                if chance > _draw(own):
                    classes[count], numbers[0, count], numbers[1, count] = own, term, chance
                    count += 1
            keys[part, row].fill(NO_KEY)

        image, heap = images[row], keys[0, row]
        peak += wide_dot(screen.centre, image)
        found, rest, sampled, corrected = 0.0, estimated, 1e-300, 1e-300
        for at in range(0 if overflowed else count):
            prefetch_class(weights, classes[min(at + 4, count - 1)])
            logit = class_dot(weights, classes[at], image) * scale_of(weights, classes[at])
            offer(heap, make_key(logit, classes[at]))
            term, estimate = np.exp(np.float32((logit - peak) * scale)), numbers[0, at]
            # A class that was drawn with a chance p stands for 1 / p - 1 others like it.
            others = 1 / numbers[1, at] - 1
            found, rest = found + term, rest - estimate
            sampled, corrected = sampled + others * estimate, corrected + others * term
        summed = found + max(rest, 0) * corrected / sampled
        # Estimates that are far too high leave only their own rounding in `rest`.
        is_sound = not overflowed and estimated / 100 < summed < np.inf
        for part in range(parts):
            partials[part, row, 0], partials[part, row, 1] = peak, 0
        partials[0, row, 1] = summed if is_sound else np.nan
