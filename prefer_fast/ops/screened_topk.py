"""Top-k on a CPU: estimate every logit in int8, then score exactly the classes that matter.

An estimate's error has a proven bound, so every class that might be among the best k is scored
again. The softmax's sum comes from the estimates. A sample of classes, drawn in proportion to their
probability, is scored again too, and corrects it even where many classes share one error.

Estimates are in bits, because torch's `exp2` is four times as fast as its `exp`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from prefer_fast.ops import onednn, ranking, torch_scoring
from prefer_fast.ops.accumulation import exact_products
from prefer_fast.ops.chunks import CPU_ELEMENTS, even_spans, spans
from prefer_fast.ops.copies import copy_of
from prefer_fast.ops.packing import unpacked
from prefer_fast.ops.ranking import TopK
from prefer_fast.ops.screen import SLAB_CLASSES, USUAL_ERROR, Screen, Slab, make_screen, rounded
from prefer_fast.ops.torch_scoring import Weights, count_classes, float_product, scaled_logits
from prefer_fast.runtime.threads import (
    across_cores,
    lightly,
    on_free_cores,
    on_one_core,
    usable_threads,
)

LEAST_CLASSES = 10_000
LEAST_CLASSES_FOR_EACH_K = 512
TILE_ROWS = 128
TILE_ELEMENTS = 1 << 19
LEAST_ROWS_A_THREAD = 32
# With so few rows, starting a product takes a fifth of its time, so each thread starts its own.
MOST_ROWS_BY_SLABS = 4
MOST_ENTRIES = 1 << 22  # that a scan holds, for all of a tile's images
# At worst, the sample leaves this relative standard deviation in a probability.
SAMPLING_ERROR = 0.002
LEAST_SAMPLE = 16  # or a few classes that round badly would speak for all the others
BITS = 1 / math.log(2)


class Query(NamedTuple):
    """Images as the screen takes them."""

    levels: Tensor  # uint8 [B, F]
    gains: Tensor  # [B, 1]: from a product of levels to an estimate
    factors: ndarray  # [2, B]: these times a class's `sizes` bound its estimate's error
    efforts: ndarray  # [B]: log2 of the sample's size, for classes whose variance is 1


class Shortlist(NamedTuple):
    """Entries of the [B, C] estimates, each image's in the order of their classes."""

    rows: ndarray  # [n]
    classes: ndarray  # [n]
    estimates: ndarray  # [n]
    floors: ndarray  # [B]: the k best classes are at least this
    totals: ndarray  # [B]: the log-sum-exp of all estimates
    screened: ndarray  # bool [B]: false for an image that the screen cannot narrow down


def serves(weights: Weights, k: int) -> bool:
    """Whether a screen is faster than scoring every class."""
    values, _, _, mask = weights
    enough = count_classes(weights) >= max(LEAST_CLASSES, LEAST_CLASSES_FOR_EACH_K * k)
    return enough and mask is None and onednn.serves(values.device, torch.int8)


def masked_topk(images: Tensor, weights: Weights, k: int, scale: float) -> TopK:
    """As `torch_scoring.masked_topk`, but with probabilities that are right to 1%."""

    def topk_of(threads: int, images: Tensor) -> TopK:
        block = partial(_topk, weights=weights, screen=screen, k=k, scale=scale, threads=threads)
        return torch_scoring.topk_by_rows(block, images, k, TILE_ROWS)

    with exact_products(images.device):
        screen, threads = copy_of(weights, images.shape[1], make_screen), usable_threads()
        if len(images) < LEAST_ROWS_A_THREAD * threads:
            answer = topk_of(threads, images)
        else:
            answer = torch_scoring.rows_across_cores(partial(topk_of, 1), images)
    if (unscreened := answer.indices.numpy()[:, 0] < 0).any():
        rows = torch.from_numpy(unscreened)
        top = torch_scoring.masked_topk(images[rows], weights, k, scale, scaled_logits)
        for whole, piece in zip(answer, top, strict=True):
            whole[rows] = piece
    return answer


@np.errstate(all="ignore")
def _topk(
    images: Tensor, weights: Weights, screen: Screen, k: int, scale: float, threads: int
) -> TopK:
    """An image that the screen cannot narrow down gets indices of -1."""
    images = lightly(torch_scoring.rounded_for, images, weights[0].dtype)
    query = on_one_core(_query, images, screen, scale)
    found, chances = _narrow(_scan(query, screen, k, threads), query, screen, k)
    logits = _rescore(images, weights, screen, scale, found, threads)
    common = scale * (images.numpy() * screen.centre.numpy()).sum(1, dtype=float)
    exact = (logits - common[found.rows]) * BITS
    normalisers = common + _totals(found, chances, exact, count_classes(weights)) / BITS

    rows, answer = np.flatnonzero(found.screened), ranking.empty_topk(images, k)
    near = np.flatnonzero(exact >= found.floors[found.rows])
    best = near[ranking.best_entries(found.rows[near], logits[near], rows, k)]
    probabilities = np.exp(logits[best] - normalisers[rows, None])
    fields = found.classes[best], logits[best], probabilities, normalisers[rows]
    for whole, field in zip(answer, fields, strict=True):
        whole.numpy()[rows] = field
    answer.indices.numpy()[~found.screened] = -1
    return answer


def _query(images: Tensor, screen: Screen, scale: float) -> Query:
    levels, scales, sizes = rounded(images)
    lengths, errors = scale * BITS * sizes.astype(float)
    # Cauchy-Schwarz, on x·w - x̂·ŵ = (x - x̂)·ŵ + x·(w - ŵ).
    factors = np.array([errors, lengths + errors])
    # A class's chance is its probability, times its error's variance over the variance allowed.
    efforts = 2 * np.log2(np.maximum(errors / USUAL_ERROR, lengths) / (BITS * SAMPLING_ERROR))
    efforts = efforts.clip(math.log2(LEAST_SAMPLE) - screen.least_variance)
    unsigned = torch.from_numpy((levels + onednn.INT8_ZERO).astype(np.uint8))
    return Query(unsigned, _column(scales.astype(float) * (scale * BITS)), factors, efforts)


def _scan(query: Query, screen: Screen, k: int, threads: int) -> Shortlist:
    """Floors and totals only rise from tile to tile, so each keeps all that the end may want."""
    batch, slabs = len(query.levels), screen.slabs
    leaders, totals = np.full((batch, k), -np.inf), np.full(batch, -np.inf)
    bounds = screen.largest @ query.factors
    # Not for NaN, or near the ends of the floats.
    room = np.where(((bounds > 1e-20) & (bounds < 500)).all(0), MOST_ENTRIES // batch, -1)
    count = min(len(slabs), math.ceil(batch * len(screen.draws) / TILE_ELEMENTS))
    spare, kept = query.gains.new_empty(batch * math.ceil(len(slabs) / count) * SLAB_CLASSES), []

    def scan_tile(slabs: list[Slab], bounds: ndarray, each: Callable[..., Any]) -> None:
        nonlocal leaders, totals, room
        products = list(each(lambda slab: slab.weights(query.levels), slabs))
        tile = (torch.cat(products, 1) if products[1:] else products[0]).mul_(query.gains)
        maxima = ranking.group_maxima(tile, k)
        leaders = ranking.largest(np.concatenate([leaders, maxima - bounds[:, None]], 1), k)
        scratch = spare[: tile.numel()].view_as(tile)
        totals = np.logaddexp2(totals, _log_sums(tile, maxima.max(1), scratch))

        # Wanted: what could reach the floor, and what is drawn for the sample.
        first = slabs[0].classes.start
        draws = torch.from_numpy(screen.draws[first : slabs[-1].classes.stop])
        torch.add(_column(totals - query.efforts), draws, out=scratch)
        wanted = tile.numpy() >= scratch.clamp_max_(_column(leaders[:, 0] - bounds)).numpy()
        wanted[room < 0] = False
        places = np.flatnonzero(wanted)
        rows = places // tile.shape[1]
        kept.append((rows, first + places - rows * tile.shape[1], tile.numpy().take(places)))
        room -= np.bincount(rows, minlength=batch)

    for run in even_spans(len(slabs), count):
        tile = slabs[run], bounds[run].max(0)
        if batch <= MOST_ROWS_BY_SLABS:
            on_one_core(scan_tile, *tile, partial(across_cores, threads=threads))
        else:
            width = slabs[run.stop - 1].classes.stop - slabs[run.start].classes.start
            on_free_cores((query.levels.shape, width), scan_tile, *tile, map)
    rows, classes, estimates = map(np.concatenate, zip(*kept, strict=True))
    screened = (room >= 0) & np.isfinite(totals)
    return Shortlist(rows, classes, estimates, leaders[:, 0], totals, screened)


def _log_sums(tile: Tensor, peaks: ndarray, scratch: Tensor) -> ndarray:
    """Each row's log-sum-exp. Taking out its peak is a pass that usual estimates do not need."""
    shifts = np.where(np.abs(peaks) < 64, 0, peaks)
    shifted = torch.sub(tile, _column(shifts), out=scratch) if shifts.any() else tile
    return np.log2(torch.exp2(shifted, out=scratch).sum(1).numpy(), dtype=float) + shifts


def _column(values: ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)[:, None])


def _narrow(found: Shortlist, query: Query, screen: Screen, k: int) -> tuple[Shortlist, ndarray]:
    """By each class's own bound. Gives the entries sorted by image, and their chances [n]."""
    rows, classes, estimates, floors, totals, screened = found
    bounds = (query.factors.take(rows, 1) * screen.sizes.take(classes, 1)).sum(0)
    # Only entries that could raise a floor are ranked. Half a bound leaves room for rounding.
    near, wanted = np.flatnonzero(estimates - bounds / 2 >= floors[rows]), np.flatnonzero(screened)
    lowest = estimates[near] - bounds[near]
    floors[wanted] = lowest[ranking.best_entries(rows[near], lowest, wanted, k)[:, -1]]
    contends, odds = estimates + bounds >= floors[rows], estimates + (query.efforts - totals)[rows]
    places = np.flatnonzero(contends | (odds >= screen.draws[classes]))
    # Past this many, it is quicker to score every class.
    screened &= np.bincount(rows[places], minlength=len(floors)) <= 2048 + len(screen.draws) // 32
    places = places[screened[rows[places]]]
    places = places[rows[places].astype(np.int16).argsort(kind="stable")]
    chances = np.exp2(odds[places] + screen.variances[classes[places]]).clip(contends[places], 1)
    entries = rows[places], classes[places], estimates[places]
    return Shortlist(*entries, floors, totals, screened), chances


def _rescore(
    images: Tensor, weights: Weights, screen: Screen, scale: float, found: Shortlist, threads: int
) -> ndarray:
    """The exact logits [n]. Fetching a class costs more than scoring it for several images.

    So that equal classes get equal logits, every piece takes the same route through the product:
    all have one size, and two images or more where there are as many.
    """
    count, channels = len(found.rows), images.shape[1]
    pieces = max(1, math.ceil(count * channels / CPU_ELEMENTS))
    size = 16 * max(1, math.ceil(count / pieces / 16))
    logits, classes = np.empty(count, np.float32), np.zeros(pieces * size, np.int64)
    classes[:count] = found.classes
    values, indices = screen.slots or (weights[0], None)
    whole = len(values) * channels

    def score(piece: slice) -> None:
        rows, own = found.rows[piece], torch.from_numpy(classes[piece.start :][:size])
        first = max(0, min(rows[0], rows[-1] - 1))
        matrix = values.index_select(0, own).float()
        if indices is not None:
            matrix = unpacked(matrix.T, indices.index_select(0, own).T, channels)
        scores = float_product(images[first : max(2, rows[-1] + 1)], matrix, whole)
        logits[piece] = scores.numpy()[rows - first, np.arange(len(rows))]

    across_cores(score, list(spans(count, size)), threads)
    if (scales := weights[2]) is not None:
        logits *= scales.numpy()[found.classes]
    return logits * np.float32(scale)


def _totals(found: Shortlist, chances: ndarray, exact: ndarray, classes: int) -> ndarray:
    """Each image's log-sum-exp: of the shortlist's `exact` bits, and of the rest, corrected."""
    by_row = partial(np.bincount, found.rows, minlength=len(found.totals))
    shares = np.exp2(found.estimates - found.totals[found.rows])
    ratios = np.exp2(exact - found.estimates)
    # The cap keeps the subtraction's rounding from counting where estimates are far too high.
    rest = np.clip(1 - by_row(shares), 0, classes * np.exp2(found.floors - found.totals))
    left_out = shares * (1 / chances - 1)  # what each sampled class stands for
    correction = by_row(left_out * (ratios - 1)) / by_row(left_out).clip(1e-300)
    return found.totals + np.log2(by_row(shares * ratios) + rest * (1 + correction))
