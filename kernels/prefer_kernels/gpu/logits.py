"""All logits, with each class's mask applied inside the kernel."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefer_kernels.gpu import tiles
from prefer_kernels.gpu.casts import rounded
from prefer_kernels.gpu.images import prepare
from prefer_kernels.gpu.launch import Launch
from prefer_kernels.gpu.products import tile_logits, tile_origin
from prefer_kernels.weights import Weights


@triton.jit(do_not_specialize=["batch"])
def logits_kernel(
    images_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    first_row, tile = tile_origin(batch, BLOCK_M)
    columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    weights = (values_ptr, indices_ptr, scales_ptr, mask_ptr)
    logits = tile_logits(
        images_ptr, weights, first_row, batch, columns, classes, F, SLOTS, BLOCK_M, BLOCK_K
    )
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    tl.store(
        out_ptr + rows.to(tl.int64) * classes + columns[None, :],
        rounded(logits, out_ptr.dtype.element_ty),
        (rows < batch) & (columns[None, :] < classes),
    )


def masked_logits(images: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
    """[B, C] in `dtype`, from contiguous images [B, F] with B >= 1."""
    launch, programs, block_m, shape = plan_logits(tiles.describe(images, weights))
    out = images.new_empty(shape, dtype=dtype)
    launch(programs, (prepare(images, weights, block_m).panels, *weights, out), *shape)
    return out


@lru_cache(1024)
def plan_logits(description: tuple[Any, ...]) -> tuple[Launch, int, int, tuple[int, int]]:
    problem = tiles.Problem(*description)
    tile = tiles.streaming_tile(problem, writes_logits=True)
    launch = tile.launch(logits_kernel, problem)
    programs = triton.cdiv(problem.batch, tile.block_m) * triton.cdiv(problem.classes, tile.block_n)
    return launch, programs, tile.block_m, (problem.batch, problem.classes)
