"""Sum the classes' exponentials by group, with no atomics and without writing the logits.

The classes are dealt into cells of CELL slots, and no cell holds two groups. One kernel reduces
every cell, and another joins runs of cells until each group is one value. With CELL = 2:

    group of class   1   0   1   1   0
    slots            1 4 | 0 2 | 3 -       classes by group; `-` is a spare slot
    bounds           0     1         3     group 0 is cell 0, and group 1 is cells 1 and 2

A cell or a group is held as two scaled logits: the log-sum-exp of its classes, and their peak.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefer_kernels.gpu import tiles
from prefer_kernels.gpu.images import prepare
from prefer_kernels.gpu.launch import Launch
from prefer_kernels.gpu.ordering import NO_KEY, absorb, key_index, make_keys
from prefer_kernels.gpu.products import deal_columns, tile_logits, tile_origin
from prefer_kernels.gpu.softmax import LOWEST, absorb_partials, relative_weight, store_answer
from prefer_kernels.weights import FAN, Weights

JOIN_BLOCK = 128
RANK_BLOCK = 2048


@triton.jit(do_not_specialize=["batch", "classes", "cells"])
def cells_kernel(
    images_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    centre_logits_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    cells: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CELL: tl.constexpr,
) -> None:
    CELLS: tl.constexpr = BLOCK_N // CELL
    RUN: tl.constexpr = 2 if indices_ptr is None and CELL > 1 else CELL
    first_row, tile = tile_origin(batch, BLOCK_M)
    slots = tile * BLOCK_N + deal_columns(BLOCK_N, CELL, RUN)
    columns = tl.load(slots_ptr + slots, slots < cells * CELL, classes)
    weights = (values_ptr, indices_ptr, scales_ptr, mask_ptr)
    logits = tile_logits(
        images_ptr, weights, first_row, batch, columns, classes, F, SLOTS, BLOCK_M, BLOCK_K
    )
    logits = tl.where(columns[None, :] < classes, logits, float("-inf"))

    by_cell = tl.reshape(logits, [BLOCK_M, CELL // RUN, CELLS, RUN])
    peaks = tl.max(tl.max(by_cell, 1), 2)
    totals = tl.sum(tl.sum(relative_weight(by_cell, peaks[:, None, :, None], scale), 1), 2)
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    peaks = peaks * scale + bias
    if centre_logits_ptr is not None:
        peaks += tl.load(centre_logits_ptr + rows, rows < batch, 0.0) * scale
    cell = tile * CELLS + tl.arange(0, CELLS)[None, :]
    offsets, live = rows.to(tl.int64) * cells + cell, (rows < batch) & (cell < cells)
    tl.store(sums_ptr + offsets, peaks + tl.log(totals), live)
    tl.store(peaks_ptr + offsets, peaks, live)


@triton.jit(do_not_specialize=["cells", "runs"])
def join_kernel(
    sums_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    joined_sums_ptr: tl.tensor,
    joined_peaks_ptr: tl.tensor,
    cells: tl.tensor,
    runs: tl.tensor,
    BLOCK: tl.constexpr,
    FAN: tl.constexpr,
) -> None:
    """Each run has up to FAN cells. One with none gives minus infinity."""
    blocks = tl.cdiv(runs, BLOCK)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    run = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(bounds_ptr + run, run < runs, 0)
    end = tl.load(bounds_ptr + run + 1, run < runs, 0)
    cell = first[:, None] + tl.arange(0, FAN)[None, :]
    sums = tl.load(sums_ptr + image * cells + cell, cell < end[:, None], float("-inf"))
    peaks = tl.load(peaks_ptr + image * cells + cell, cell < end[:, None], float("-inf"))
    peak = tl.max(peaks, 1)
    total = tl.sum(tl.exp(sums - tl.maximum(peak, LOWEST)[:, None]), 1)
    tl.store(joined_sums_ptr + image * runs + run, peak + tl.log(total), run < runs)
    tl.store(joined_peaks_ptr + image * runs + run, peak, run < runs)


@triton.jit(do_not_specialize=["groups", "k"])
def rank_kernel(
    sums_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    probabilities_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    best_peaks_ptr: tl.tensor,
    groups: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    row = image.to(tl.int64) * groups
    best = tl.full([1, K], NO_KEY, tl.int64)
    peak, total = tl.full([1, 1], LOWEST, tl.float32), tl.zeros([1, 1], tl.float32)
    start = 0
    while start < groups:
        group = start + tl.arange(0, BLOCK)[None, :]
        sums = tl.load(sums_ptr + row + group, group < groups, float("-inf"))
        best = absorb(best, make_keys(sums, group, group < groups), k)
        peak, total = absorb_partials(peak, total, sums, 1.0, 1.0)
        start += BLOCK
    outputs = (indices_ptr, logits_ptr, probabilities_ptr, normalisers_ptr)
    rows = tl.full([1, 1], image, tl.int32)
    store_answer(outputs, rows, image + 1, best, total, 0.0, k, 1.0, 0.0 if SIGMOID else None)
    rank = tl.arange(0, K)[None, :]
    best_peaks = tl.load(peaks_ptr + row + key_index(best), rank < k, 0.0)
    tl.store(best_peaks_ptr + image.to(tl.int64) * k + rank, best_peaks, rank < k)


def group_logits(
    images: Tensor,
    weights: Weights,
    slots: Tensor,
    bounds: list[Tensor],
    scale: float,
    centre: Tensor | None,
    bias: float,
) -> tuple[Tensor, Tensor]:
    (batch, _), (cells, cell) = images.shape, slots.shape
    launch, tile, classes = _plan_cells(tiles.describe(images, weights), cell)
    sums = images.new_empty((batch, cells), dtype=torch.float32)
    peaks = torch.empty_like(sums)
    centre_logits = None if centre is None else sums.new_empty(batch)
    panels = prepare(images, weights, tile.block_m, centre, centre_logits).panels
    programs = triton.cdiv(batch, tile.block_m) * triton.cdiv(cells * cell, tile.block_n)
    tensors = (panels, *weights, slots, centre_logits, sums, peaks)
    launch(programs, tensors, batch, classes, cells, scale, bias)
    for runs in bounds:
        sums, peaks = _join_cells(sums, peaks, runs)
    return sums, peaks


@lru_cache(1024)
def _plan_cells(description: tuple[Any, ...], cell: int) -> tuple[Launch, tiles.Tile, int]:
    problem = tiles.Problem(*description)
    tile = tiles.streaming_tile(problem, writes_logits=True)
    if cell < 16 or problem.slots:  # or the many results, or the gathers, would spill registers
        tile = tile._replace(num_warps=8, per_sm=1)
    return tile.launch(cells_kernel, problem, CELL=cell), tile, problem.classes


def _join_cells(sums: Tensor, peaks: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Two [B, n] -> two [B, m]. Run r is the cells from `bounds[r]` to `bounds[r + 1]`."""
    (batch, cells), runs = sums.shape, len(bounds) - 1
    joined = sums.new_empty((batch, runs)), sums.new_empty((batch, runs))
    programs = batch * triton.cdiv(runs, JOIN_BLOCK)
    _JOIN(programs, (sums, peaks, bounds, *joined), cells, runs)
    return joined


_JOIN = Launch(join_kernel, 4, 1, 4, BLOCK=JOIN_BLOCK, FAN=FAN)


def rank_groups(sums: Tensor, peaks: Tensor, k: int, sigmoid: bool) -> list[Tensor]:
    batch, groups = sums.shape
    logits = sums.new_empty((batch, k))
    indices = torch.empty_like(logits, dtype=torch.int64)
    outputs = [indices, logits, torch.empty_like(logits), sums.new_empty(batch)]
    outputs.append(torch.empty_like(logits))
    launch = _plan_rank(max(8, triton.next_power_of_2(k)), sigmoid)
    launch(batch, (sums, peaks, *outputs), groups, k)
    return outputs


@lru_cache
def _plan_rank(places: int, sigmoid: bool) -> Launch:
    return Launch(rank_kernel, 8, 1, 1, BLOCK=RANK_BLOCK, K=places, SIGMOID=sigmoid)
