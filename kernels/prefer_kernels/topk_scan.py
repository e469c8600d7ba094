"""The first top-k kernel: multiply everything, and keep only maxima and partial softmaxes.

An image's row of the workspace holds the maximum of each GROUP of classes, then the logits
themselves if KEEP, then each tile's softmax peak, and each tile's total.
"""

import triton
import triton.language as tl

from prefer_kernels.products import tile_logits, tile_origin
from prefer_kernels.softmax import relative_weight

# Consecutive classes that one thread holds. A group is one cell or two.
CELL = tl.constexpr(16)


@triton.jit(do_not_specialize=["batch"])
def scan_kernel(
    images: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    workspace: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    logits_at: tl.tensor,
    peaks_at: tl.tensor,
    totals_at: tl.tensor,
    row_size: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    KEEP: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = SHAPE[2]
    GROUPS: tl.constexpr = COLUMNS // GROUP
    CELLS: tl.constexpr = COLUMNS // CELL
    # A tensor core leaves each thread pairs of columns, spaced apart. Dealing the classes out to
    # the columns in pairs puts a cell in one thread, whose maximum then needs no shuffle.
    RUN: tl.constexpr = 2 if indices is None else CELL
    dealt = tl.arange(0, COLUMNS)
    if RUN < CELL:
        dealt = dealt // RUN % CELLS * CELL + dealt // (RUN * CELLS) * RUN + dealt % RUN

    first_row, tile = tile_origin(batch, ROWS)
    columns = tile * COLUMNS + dealt
    weights = (values, indices, scales, mask)
    logits = tile_logits(images, weights, first_row, batch, columns, classes, SHAPE)
    if (tile + 1) * COLUMNS > classes:
        logits = tl.where(columns[None, :] < classes, logits, float("-inf"))

    rows = first_row + tl.arange(0, ROWS)[:, None]
    row = workspace + rows.to(tl.int64) * row_size
    cells = tl.reshape(logits, [ROWS, CELL // RUN, CELLS, RUN])
    maxima = tl.max(tl.max(cells, 1), 2)
    by_group = tl.max(tl.reshape(maxima, [ROWS, GROUPS, GROUP // CELL]), 2)
    tl.store(row + tile * GROUPS + tl.arange(0, GROUPS)[None, :], by_group, rows < batch)
    if KEEP:
        in_order = tl.reshape(tl.permute(cells, [0, 2, 1, 3]), [ROWS, COLUMNS])
        at = logits_at + tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(row + at, in_order, rows < batch)
    peak = tl.max(maxima, 1, keep_dims=True)
    total = tl.sum(relative_weight(logits, peak, scale), 1, keep_dims=True)
    tl.store(row + peaks_at + tile, peak, rows < batch)
    tl.store(row + totals_at + tile, total, rows < batch)
