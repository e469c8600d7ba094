"""Top-k: by scoring every class exactly, or by the screen where that is allowed and faster."""

from functools import partial

import numpy as np
from torch import Tensor

from prefer_kernels.cpu import screened
from prefer_kernels.cpu.blocks import MOST_ROWS, by_blocks, each_span
from prefer_kernels.cpu.compiling import Doubles3, Floats1, Floats2, Kernel, Longs2, Longs3
from prefer_kernels.cpu.images import prepare, prepare_kernel
from prefer_kernels.cpu.products import exact_cycles, panel_logits, room_for_logits
from prefer_kernels.cpu.ranking import (
    Answer,
    absorb,
    empty_parts,
    finish_kernel,
    no_leaders,
    store_partials,
)
from prefer_kernels.cpu.rows import KINDS, Stored, address, stored
from prefer_kernels.cpu.screen import Screen, screen_for
from prefer_kernels.cpu.simd import LANES, load
from prefer_kernels.threads import threads_for
from prefer_kernels.weights import ScreenCache, Weights

_BLOCK_BYTES = 16 << 20  # of keys or shortlists, for each thread


def masked_topk(
    embeddings: Tensor,
    weights: Weights,
    k: int,
    scale: float,
    centre: Tensor | None = None,
    bias: float | None = None,
    cache: ScreenCache | None = None,
) -> list[Tensor]:
    batch, channels = embeddings.shape
    matrix, answer = stored(weights, channels), Answer(batch, k, scale, bias)
    screen = None if cache is None else screen_for(matrix, cache, batch, k)
    threads = threads_for(exact_cycles(batch, matrix))
    if screen is None and threads == 1 and batch <= MOST_ROWS:
        source = address(embeddings), KINDS[embeddings.dtype], address(centre)
        _in_one_call(*source, matrix, *answer.options, *answer.arrays)
    else:
        _in_blocks(embeddings, centre, matrix, screen, k, scale, answer, threads)
    return answer.tensors()


def _in_blocks(
    embeddings: Tensor,
    centre: Tensor | None,
    matrix: Stored,
    screen: Screen | None,
    k: int,
    scale: float,
    answer: Answer,
    threads: int,
) -> None:
    def exactly(images: np.ndarray, spans: list[slice]) -> tuple[np.ndarray, np.ndarray]:
        parts = empty_parts(len(spans), len(images), k)
        each_span(partial(_scan, images, matrix, scale, *parts), spans)
        return parts

    def rank(rows: slice, spans: list[slice]) -> None:
        images, centre_logits = prepare(embeddings, rows, matrix, centre)
        if screen is None:
            return answer.fill(rows.start, *exactly(images, spans), centre_logits)
        keys, partials, failed = screened.rank(images, matrix, screen, k, scale, spans)
        if len(failed):
            keys[:, failed], partials[:, failed] = exactly(images[failed], spans)
        return answer.fill(rows.start, keys, partials, centre_logits)

    row_bytes = 8 * k if screen is None else screened.shortlist_bytes(k)
    most_rows = max(1, min(MOST_ROWS, _BLOCK_BYTES // row_bytes))
    by_blocks(rank, len(embeddings), matrix.classes, threads, most_rows)


@Kernel
def _scan(
    images: Floats2,
    weights: Stored,
    scale: float,
    keys: Longs3,
    partials: Doubles3,
    part: int,
    start: int,
    stop: int,
) -> None:
    leaders = no_leaders(keys[part], scale)
    room = room_for_logits(images, weights)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        panel_logits(images, weights, first, count, room)
        for row in range(len(images)):
            absorb(leaders, row, load(room.logits, row * LANES), 0.0, first, count)
    store_partials(leaders, partials[part])


@Kernel
def _in_one_call(
    embeddings: int,
    kind: int,
    centre: int,
    weights: Stored,
    scale: float,
    bias: float,
    sigmoid: bool,
    indices: Longs2,
    logits: Floats2,
    probabilities: Floats2,
    normalisers: Floats1,
) -> None:
    """For a small job, where the Python between the steps would take longer than they do."""
    batch, k = indices.shape
    images, centre_logits = prepare_kernel(
        embeddings, kind, 0, batch, centre, weights.kind, weights.channels
    )
    keys, partials = np.empty((1, batch, k), np.int64), np.empty((1, batch, 2))
    _scan(images, weights, scale, keys, partials, 0, 0, weights.classes)
    outputs = indices, logits, probabilities, normalisers
    finish_kernel(keys, partials, centre_logits, scale, bias, sigmoid, 0, *outputs)
