"""Sum the classes' exponentials by group, and rank the groups.

A group's classes lie anywhere among the weights. So a few images' logits are written in the order
of the classes, which reads the weights once and in order, and each group then gathers its own.
"""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from prefer_kernels.cpu.blocks import by_blocks
from prefer_kernels.cpu.compiling import Doubles3, Floats1, Floats2, Ints1, Kernel, Longs3
from prefer_kernels.cpu.images import prepare
from prefer_kernels.cpu.logits import write_logits
from prefer_kernels.cpu.products import exact_cycles
from prefer_kernels.cpu.ranking import BITS, Answer, absorb, empty_parts, no_leaders, store_partials
from prefer_kernels.cpu.rows import FLOAT32, address_of, empty, load_as, scratch, stored
from prefer_kernels.cpu.simd import LANES, exp2, floats, largest, load, maximum, store, total
from prefer_kernels.threads import across_cores, even_spans, threads_for
from prefer_kernels.weights import Weights

_LOGITS_HELD = 1 << 25
_CYCLES_A_LOGIT = 4  # to gather it, or to rank it


def group_logits(
    embeddings: Tensor,
    weights: Weights,
    slots: Tensor,
    bounds: list[Tensor],
    scale: float,
    centre: Tensor | None,
    bias: float,
) -> tuple[Tensor, Tensor]:
    batch, channels = embeddings.shape
    matrix, starts = stored(weights, channels), bounds[-1].numpy()
    for finer in bounds[-2::-1]:
        starts = finer.numpy()[starts]
    members, starts = slots.numpy().ravel(), starts * np.int32(slots.shape[1])
    sums, peaks = (np.empty((batch, len(starts) - 1), np.float32) for _ in range(2))
    most_rows = min(batch, max(1, _LOGITS_HELD // matrix.classes))
    held = empty((most_rows, matrix.classes), torch.float32)
    threads = threads_for(exact_cycles(batch, matrix))
    # Each thread gathers for the groups that hold its share of the slots.
    runs = even_spans(len(members), threads_for(held.numel() * _CYCLES_A_LOGIT))
    cuts = np.searchsorted(starts[:-1], [run.start for run in runs]).tolist()
    shares = list(pairwise([*cuts, len(starts) - 1]))

    def reduce(rows: slice) -> None:
        images, centre_logits = prepare(embeddings, rows, matrix, centre)

        def score(own: slice, spans: list[slice]) -> None:
            write_logits(images[own], matrix, spans, held[own])

        by_blocks(score, len(images), matrix.classes, threads)
        inputs = held.numpy(), centre_logits, members, starts, scale, bias
        gather = partial(_gather, *inputs, sums[rows], peaks[rows])
        across_cores(lambda share: gather(*share), shares, len(shares))

    for rows in even_spans(batch, -(-batch // most_rows)):
        reduce(rows)
    return torch.from_numpy(sums), torch.from_numpy(peaks)


@Kernel
def _gather(
    logits: Floats2,
    centre_logits: Floats1,
    members: Ints1,
    starts: Ints1,
    scale: float,
    bias: float,
    sums: Floats2,
    peaks: Floats2,
    first: int,
    last: int,
) -> None:
    """Group g is `members[starts[g]:starts[g + 1]]`, less those that are not classes."""
    classes, rate = np.uint32(logits.shape[1]), np.float32(scale * BITS)
    most = 0
    for group in range(first, last):
        most = max(most, len(members[starts[group] : starts[group + 1]]))
    gathered = scratch(1, most + LANES, np.float32)[0]
    for row in range(len(sums)):
        own, common = logits[row], centre_logits[row] * scale + bias
        for group in range(first, last):
            slots, count = members[starts[group] : starts[group + 1]], np.uint64(0)
            for slot in range(len(slots)):
                member = np.uint32(slots[slot])
                gathered[count] = own[member if member < classes else np.uint32(0)]
                count += np.uint64(member < classes)
            store(gathered, count, -np.inf)
            highest = load(gathered, 0)
            for at in range(LANES, count, LANES):
                highest = maximum(highest, load(gathered, at))
            peak, terms = largest(highest), floats(0)
            for at in range(0, count, LANES):
                terms = terms + exp2((load(gathered, at) - peak) * rate)
            peaks[row, group] = peak * scale + common
            sums[row, group] = peak * scale + common + np.log(total(terms))


def rank_groups(sums: Tensor, peaks: Tensor, k: int, sigmoid: bool) -> list[Tensor]:
    batch, groups = sums.shape
    answer = Answer(batch, k, 1.0, 0.0 if sigmoid else None)

    def rank(rows: slice) -> None:
        parts = empty_parts(1, rows.stop - rows.start, k)
        _rank(sums.numpy()[rows], *parts)
        answer.fill(rows.start, *parts, np.zeros(rows.stop - rows.start, np.float32))

    threads = min(batch, threads_for(batch * groups * _CYCLES_A_LOGIT))
    across_cores(rank, even_spans(batch, threads), threads)
    best_peaks = np.take_along_axis(peaks.numpy(), answer.arrays[0], 1)
    return [*answer.tensors(), torch.from_numpy(best_peaks)]


@Kernel
def _rank(logits: Floats2, keys: Longs3, partials: Doubles3) -> None:
    leaders, (batch, groups) = no_leaders(keys[0], 1.0), logits.shape
    for row in range(batch):
        for first in range(0, groups, LANES):
            count = min(LANES, groups - first)
            vector = load_as(address_of(logits), FLOAT32, row * groups + first, count)
            absorb(leaders, row, vector, 0.0, first, count)
    store_partials(leaders, partials[0])
