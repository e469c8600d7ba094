"""One tile of logits, for either layout of the weights. Every scoring kernel is built on it.

A tile is BLOCK_M images by BLOCK_N classes, and takes BLOCK_K of the F channels in a step, or of
the SLOTS where the layout is sparse.
"""

import triton
import triton.language as tl

from prefer_kernels.gpu.casts import at_run_time, dot_operand, int8_as_float16, rounded


@triton.jit
def tile_origin(batch: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first image and its tile of classes.

    Neighbouring programs share their classes, so the weights leave main memory once.
    """
    row_tiles = tl.cdiv(batch, BLOCK_M)
    return tl.program_id(0) % row_tiles * BLOCK_M, tl.program_id(0) // row_tiles


@triton.jit
def deal_columns(BLOCK_N: tl.constexpr, CELL: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Which of a tile's classes each column takes, so that one thread holds a whole cell.

    A tensor core leaves each thread a RUN of two in every eight columns, so the classes are dealt
    out in pairs, and reducing a cell needs no shuffle. With 4 cells of 16:

        column   0  1   2  3   4  5   6  7   8  9  10 11 ...
        class    0  1  16 17  32 33  48 49   2  3  18 19 ...
        thread   0  0   1  1   2  2   3  3   0  0   1  1 ...

    A row of logits then has the shape [CELL / RUN, cells, RUN].
    """
    CELLS: tl.constexpr = BLOCK_N // CELL
    column = tl.arange(0, BLOCK_N)
    if RUN < CELL:
        column = column // RUN % CELLS * CELL + column // (RUN * CELLS) * RUN + column % RUN
    return column


@triton.jit
def tile_logits(
    images_ptr: tl.tensor,
    weights: tl.tuple,
    first_row: tl.tensor,
    batch: tl.tensor,
    columns: tl.tensor,
    classes: tl.tensor,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    factors: tl.tensor = None,
) -> tl.tensor:
    """float32 [BLOCK_M, N] for the images from `first_row` and the classes `columns` [N].

    `images_ptr` is to `Images.panels`, and `factors` [BLOCK_M, 1] scale those before rounding.
    Rows from `batch` and columns from `classes` are zero.
    """
    values_ptr, indices_ptr, scales_ptr, _ = weights
    DTYPE: tl.constexpr = tl.float16 if scales_ptr is not None else values_ptr.dtype.element_ty
    images = (images_ptr + first_row.to(tl.int64) * F, batch - first_row, factors)
    if indices_ptr is None:
        logits = _dense_tile(images, weights, columns, classes, F, BLOCK_M, BLOCK_K, DTYPE)
    else:
        logits = _sparse_tile(images, weights, columns, classes, F, SLOTS, BLOCK_M, BLOCK_K, DTYPE)
    if scales_ptr is not None:
        logits *= tl.load(scales_ptr + columns, columns < classes, 0.0)[None, :]
    return logits


@triton.jit
def _dense_tile(
    images: tl.tuple,
    weights: tl.tuple,
    columns: tl.tensor,
    classes: tl.tensor,
    F: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    images_ptr, live_rows, factors = images
    values_ptr, _, _, mask_ptr = weights
    rows = tl.arange(0, BLOCK_M)[:, None]
    channels = tl.arange(0, BLOCK_K)
    image_offsets = rows * F + channels[None, :]
    weight_offsets = columns[None, :].to(tl.int64) * F + channels[:, None]
    logits = tl.zeros([BLOCK_M, columns.shape[0]], tl.float32)
    for start in range(0, at_run_time(F), BLOCK_K):
        image_live = rows < live_rows
        weight_live = columns[None, :] < classes
        if F % BLOCK_K != 0:
            image_live &= channels[None, :] < F - start
            weight_live &= channels[:, None] < F - start
        x = tl.load(images_ptr + start + image_offsets, image_live, 0.0)
        x = rounded(x if factors is None else x.to(tl.float32) * factors, DTYPE)
        w = tl.load(values_ptr + start + weight_offsets, weight_live, 0.0)
        if w.dtype == tl.int8:
            w = int8_as_float16(w)
        if mask_ptr is not None:
            kept = tl.load(mask_ptr + start + weight_offsets, weight_live, 0)
            w = tl.where(kept, w, tl.zeros_like(w))
        # Three TF32 products keep float32's accuracy on the tensor cores; one would not.
        PRECISION: tl.constexpr = "tf32x3" if tl.float32 == DTYPE else "tf32"
        logits = tl.dot(dot_operand(x), dot_operand(w), logits, input_precision=PRECISION)
    return logits


@triton.jit
def _sparse_tile(
    images: tl.tuple,
    weights: tl.tuple,
    columns: tl.tensor,
    classes: tl.tensor,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    panel_ptr, _, factors = images
    _, _, _, mask_ptr = weights
    logits = tl.zeros([columns.shape[0], BLOCK_M], tl.float32)
    # Fetched a step ahead by hand: Triton's pipeliner would also send the gather from the panel
    # through shared memory, around the L1 cache that it depends on.
    next_channels, next_values = _load_slots(weights, 0, columns, classes, SLOTS, BLOCK_K)
    for start in tl.range(0, at_run_time(SLOTS), BLOCK_K, num_stages=1):
        channels, w = next_channels.to(tl.uint16).to(tl.int32), next_values
        next_channels, next_values = _load_slots(
            weights, start + BLOCK_K, columns, classes, SLOTS, BLOCK_K
        )
        if w.dtype == tl.int8:
            w = int8_as_float16(w)
        if mask_ptr is not None:
            offsets = columns[None, :].to(tl.int64) * F + channels
            kept = tl.load(mask_ptr + offsets, columns[None, :] < classes, 0)
            w = tl.where(kept, w, tl.zeros_like(w))
        # Gathered flat, so that every Triton release keeps a class's slots in one thread.
        flat = tl.reshape(channels, [channels.numel])
        x = tl.load(panel_ptr + (flat[:, None] * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]))
        x = rounded(x if factors is None else x.to(tl.float32) * tl.trans(factors), DTYPE)
        x = tl.reshape(x, [BLOCK_K, columns.shape[0], BLOCK_M])
        logits += tl.sum(x.to(tl.float32) * w.to(tl.float32)[:, :, None], 0)
    return tl.trans(logits)


@triton.jit
def _load_slots(
    weights: tl.tuple,
    start: tl.tensor,
    columns: tl.tensor,
    classes: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Channels and values, [BLOCK_K, N], of the slots from `start`; zeros past the last."""
    values_ptr, indices_ptr, _, _ = weights
    slots = tl.arange(0, BLOCK_K)[:, None]
    first = tl.cast(classes, tl.int64) * start
    offsets = slots * classes + columns[None, :]
    live = (slots < SLOTS - start) & (columns[None, :] < classes)
    channels = tl.load(indices_ptr + first + offsets, live, 0)
    return channels, tl.load(values_ptr + first + offsets, live, 0.0)
