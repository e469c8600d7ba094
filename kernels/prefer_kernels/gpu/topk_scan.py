"""The first top-k kernel: multiply everything, and keep only maxima and partial softmaxes.

An image's row of the workspace holds the maximum of each GROUP of classes, then the logits
themselves if STORE_LOGITS, then each tile's softmax peak, and each tile's total.
"""

import triton
import triton.language as tl

from prefer_kernels.gpu.products import deal_columns, tile_logits, tile_origin
from prefer_kernels.gpu.softmax import relative_weight

# Consecutive classes that one thread holds. A group is one cell or two.
CELL = tl.constexpr(16)


@triton.jit(do_not_specialize=["batch"])
def scan_kernel(
    images_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    logits_at: tl.tensor,
    peaks_at: tl.tensor,
    totals_at: tl.tensor,
    row_size: tl.tensor,
    scale: tl.tensor,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    STORE_LOGITS: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = BLOCK_N // GROUP
    CELLS: tl.constexpr = BLOCK_N // CELL
    RUN: tl.constexpr = 2 if indices_ptr is None else CELL
    first_row, tile = tile_origin(batch, BLOCK_M)
    columns = tile * BLOCK_N + deal_columns(BLOCK_N, CELL, RUN)
    weights = (values_ptr, indices_ptr, scales_ptr, mask_ptr)
    logits = tile_logits(
        images_ptr, weights, first_row, batch, columns, classes, F, SLOTS, BLOCK_M, BLOCK_K
    )
    if (tile + 1) * BLOCK_N > classes:
        logits = tl.where(columns[None, :] < classes, logits, float("-inf"))

    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    row_ptrs = workspace_ptr + rows.to(tl.int64) * row_size
    cells = tl.reshape(logits, [BLOCK_M, CELL // RUN, CELLS, RUN])
    maxima = tl.max(tl.max(cells, 1), 2)
    by_group = tl.max(tl.reshape(maxima, [BLOCK_M, GROUPS, GROUP // CELL]), 2)
    tl.store(row_ptrs + tile * GROUPS + tl.arange(0, GROUPS)[None, :], by_group, rows < batch)
    if STORE_LOGITS:
        in_order = tl.reshape(tl.permute(cells, [0, 2, 1, 3]), [BLOCK_M, BLOCK_N])
        offsets = logits_at + tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        tl.store(row_ptrs + offsets, in_order, rows < batch)
    peak = tl.max(maxima, 1, keep_dims=True)
    total = tl.sum(relative_weight(logits, peak, scale), 1, keep_dims=True)
    tl.store(row_ptrs + peaks_at + tile, peak, rows < batch)
    tl.store(row_ptrs + totals_at + tile, total, rows < batch)
