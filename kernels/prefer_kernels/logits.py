"""All logits, with each class's mask applied inside the kernel."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefer_kernels import tiles
from prefer_kernels.casts import rounded
from prefer_kernels.launch import Launch
from prefer_kernels.products import Weights, as_panels, rounded_early, tile_logits, tile_origin


@triton.jit(do_not_specialize=["batch"])
def logits_kernel(
    images: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = SHAPE[2]
    first_row, tile = tile_origin(batch, ROWS)
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    weights = (values, indices, scales, mask)
    logits = tile_logits(images, weights, first_row, batch, columns, classes, SHAPE)
    rows = first_row + tl.arange(0, ROWS)[:, None]
    tl.store(
        out + rows.to(tl.int64) * classes + columns[None, :],
        rounded(logits, out.dtype.element_ty),
        (rows < batch) & (columns[None, :] < classes),
    )


def masked_logits(images: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
    """[B, C] in `dtype`, from contiguous images [B, F] with B >= 1."""
    images = rounded_early(images, weights)
    launch, programs, rows, shape = plan_logits(tiles.describe(images, weights))
    out = images.new_empty(shape, dtype=dtype)
    launch(programs, (as_panels(images, weights, rows), *weights, out), *shape)
    return out


@lru_cache(1024)
def plan_logits(description: tuple[Any, ...]) -> tuple[Launch, int, int, tuple[int, int]]:
    problem = tiles.Problem(*description)
    tile = tiles.streaming_tile(problem, writes_logits=True)
    launch = tile.launch(logits_kernel, problem)
    programs = triton.cdiv(problem.batch, tile.rows) * triton.cdiv(problem.classes, tile.columns)
    return launch, programs, tile.rows, (problem.batch, problem.classes)
