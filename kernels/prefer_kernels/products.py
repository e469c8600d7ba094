"""One tile of logits, for either layout of the weights. Every scoring kernel is built on it."""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefer_kernels.casts import at_run_time, dot_operand, int8_as_float16, rounded

# Contiguous values, int16 indices, float32 scales [C] for int8 values, and a bool mask [C, F].
# With indices the layout is sparse and both are [S, C]; without, the values are [C, F].
Weights: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

# Batches up to this are rounded inside the kernels, which saves a launch.
SHORT_BATCH = 16


def product_type(stored: torch.dtype) -> torch.dtype:
    return torch.float16 if stored == torch.int8 else stored


def rounded_early(images: Tensor, weights: Weights) -> Tensor:
    """A long batch in the type of the product, since a tall tile would stall on converting it."""
    if images.shape[0] <= SHORT_BATCH:
        return images
    return images.to(product_type(weights[0].dtype))


def as_panels(images: Tensor, weights: Weights, rows: int) -> Tensor:
    """Images [B, F] as a tile of `rows` rows reads them.

    For the sparse layout that is [B / rows, F, rows]: one load fetches a channel of many images.
    """
    if weights[1] is None or rows == 1:
        return images
    if spare := -len(images) % rows:
        images = torch.nn.functional.pad(images, (0, 0, 0, spare))
    panels = images.view(-1, rows, images.shape[1]).transpose(1, 2)
    dtype = product_type(weights[0].dtype)
    return panels.to(dtype, memory_format=torch.contiguous_format, copy=True)


@triton.jit
def tile_origin(batch: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first image and its tile of classes.

    Neighbouring programs share their classes, so the weights leave main memory once.
    """
    row_tiles = tl.cdiv(batch, ROWS)
    return tl.program_id(0) % row_tiles * ROWS, tl.program_id(0) // row_tiles


@triton.jit
def tile_logits(
    images: tl.tensor,
    weights: tl.tuple,
    first_row: tl.tensor,
    batch: tl.tensor,
    columns: tl.tensor,
    classes: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """float32 [ROWS, N] for images from `first_row` and the classes `columns` [N].

    `images` is laid out by `as_panels`. Rows from `batch` and columns from `classes` are zero.
    SHAPE is (F, S, ROWS, DEPTH), where DEPTH is the channels or slots taken in one step.
    """
    values, indices, scales, mask = weights
    F: tl.constexpr = SHAPE[0]
    DTYPE: tl.constexpr = tl.float16 if scales is not None else values.dtype.element_ty
    images += first_row.to(tl.int64) * F
    if indices is None:
        logits = _dense_tile(
            images, values, mask, batch - first_row, columns, classes, SHAPE, DTYPE
        )
    else:
        logits = _sparse_tile(images, values, indices, mask, columns, classes, SHAPE, DTYPE)
    if scales is not None:
        logits *= tl.load(scales + columns, columns < classes, 0.0)[None, :]
    return logits


@triton.jit
def _dense_tile(
    images: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    classes: tl.tensor,
    SHAPE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    F: tl.constexpr = SHAPE[0]
    ROWS: tl.constexpr = SHAPE[2]
    DEPTH: tl.constexpr = SHAPE[3]
    rows = tl.arange(0, ROWS)[:, None]
    depth = tl.arange(0, DEPTH)
    image_at = rows * F + depth[None, :]
    weight_at = columns[None, :].to(tl.int64) * F + depth[:, None]
    logits = tl.zeros([ROWS, columns.shape[0]], tl.float32)
    for start in range(0, at_run_time(F), DEPTH):
        image_live = rows < live_rows
        weight_live = columns[None, :] < classes
        if F % DEPTH != 0:
            image_live &= depth[None, :] < F - start
            weight_live &= depth[:, None] < F - start
        x = rounded(tl.load(images + start + image_at, image_live, 0.0), DTYPE)
        w = tl.load(values + start + weight_at, weight_live, 0.0)
        if w.dtype == tl.int8:
            w = int8_as_float16(w)
        if mask is not None:
            w = tl.where(tl.load(mask + start + weight_at, weight_live, 0), w, tl.zeros_like(w))
        # Three TF32 products keep float32's accuracy on the tensor cores; one would not.
        PRECISION: tl.constexpr = "tf32x3" if tl.float32 == DTYPE else "tf32"
        logits = tl.dot(dot_operand(x), dot_operand(w), logits, input_precision=PRECISION)
    return logits


@triton.jit
def _sparse_tile(
    panel: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
    columns: tl.tensor,
    classes: tl.tensor,
    SHAPE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    F: tl.constexpr = SHAPE[0]
    SLOTS: tl.constexpr = SHAPE[1]
    ROWS: tl.constexpr = SHAPE[2]
    DEPTH: tl.constexpr = SHAPE[3]
    logits = tl.zeros([columns.shape[0], ROWS], tl.float32)
    # Fetched a step ahead by hand: Triton's pipeliner would also send the gather from the panel
    # through shared memory, around the L1 cache that it depends on.
    next_channels, next_values = _load_slots(values, indices, 0, columns, classes, SHAPE)
    for start in tl.range(0, at_run_time(SLOTS), DEPTH, num_stages=1):
        channels, w = next_channels.to(tl.uint16).to(tl.int32), next_values
        next_channels, next_values = _load_slots(
            values, indices, start + DEPTH, columns, classes, SHAPE
        )
        if w.dtype == tl.int8:
            w = int8_as_float16(w)
        if mask is not None:
            at = columns[None, :].to(tl.int64) * F + channels
            w = tl.where(tl.load(mask + at, columns[None, :] < classes, 0), w, tl.zeros_like(w))
        # Gathered flat, so that every Triton release keeps a class's slots in one thread.
        flat = tl.reshape(channels, [channels.numel])
        x = tl.load(panel + (flat[:, None] * ROWS + tl.arange(0, ROWS)[None, :]))
        x = tl.reshape(x, [DEPTH, columns.shape[0], ROWS])
        logits += tl.sum(rounded(x, DTYPE).to(tl.float32) * w.to(tl.float32)[:, :, None], 0)
    return tl.trans(logits)


@triton.jit
def _load_slots(
    values: tl.tensor,
    indices: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    classes: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Channels and values, [DEPTH, N], of the slots from `start`; zeros past the last."""
    slots = tl.arange(0, SHAPE[3])[:, None]
    first = tl.cast(classes, tl.int64) * start
    at = slots * classes + columns[None, :]
    live = (slots < SHAPE[1] - start) & (columns[None, :] < classes)
    return tl.load(indices + first + at, live, 0), tl.load(values + first + at, live, 0.0)
