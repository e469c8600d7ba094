"""Images on their way into a product: scaled to unit length, rounded, and laid out for gathers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefer_kernels.gpu.casts import rounded
from prefer_kernels.gpu.launch import row_launch
from prefer_kernels.weights import Weights

# Batches up to this are rounded inside the product, which saves a launch. A taller tile would
# stall on the conversion.
SHORT_BATCH = 16


class Images(NamedTuple):
    rows: Tensor  # [B, F]
    # What a tile reads. For sparse weights its memory is [B / BLOCK_M, F, BLOCK_M], padded with
    # zeros, so that one load fetches a channel of many images. Otherwise it is `rows`.
    panels: Tensor


@triton.jit
def measure(embeddings: tl.tensor, centre: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The squared length, and the product with the centre, of float32 [M, K]: two [M, 1].

    The first is float64, where no float32's square overflows or vanishes.
    """
    wide = embeddings.to(tl.float64)
    squares = tl.sum(wide * wide, 1, keep_dims=True)
    return squares, tl.sum(embeddings * centre, 1, keep_dims=True)


@triton.jit
def normalising(squares: tl.tensor, on_centre: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From `measure`: the factor that gives unit length, and the unit image's centre logit."""
    factor = (1.0 / tl.sqrt(squares)).to(tl.float32)
    return factor, on_centre * factor


@triton.jit(do_not_specialize=["batch"])
def prepare_kernel(
    embeddings_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    panels_ptr: tl.tensor,
    centre_logits_ptr: tl.tensor,
    batch: tl.tensor,
    F: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BLOCK_F)[None, :]
    live = (channel < F) & (row < batch)
    image = tl.load(embeddings_ptr + row * F + channel, live, 0.0).to(tl.float32)
    if centre_ptr is not None:
        centre = tl.load(centre_ptr + channel, channel < F, 0.0)
        factor, centre_logit = normalising(*measure(image, centre))
        image = tl.where(live, image * factor, 0.0)
        tl.store(centre_logits_ptr + row, tl.sum(centre_logit), row < batch)
    image = rounded(image, rows_ptr.dtype.element_ty)
    tl.store(rows_ptr + row * F + channel, image, live)
    if panels_ptr is not None:
        panel_ptr = panels_ptr + row // BLOCK_M * (F * BLOCK_M)
        tl.store(panel_ptr + channel * BLOCK_M + row % BLOCK_M, image, channel < F)


def prepare(
    embeddings: Tensor,
    weights: Weights,
    block_m: int,
    centre: Tensor | None = None,
    centre_logits: Tensor | None = None,
) -> Images:
    """Contiguous embeddings [B, F], ready for tiles of `block_m` images, in at most one launch.

    With a `centre` [F] they get unit length, and `centre_logits` [B] their products with it.
    """
    batch, channels = embeddings.shape
    dtype = weights.image_dtype
    panel = 1 if weights.indices is None else block_m
    if centre is None and panel == 1 and (batch <= SHORT_BATCH or embeddings.dtype == dtype):
        return Images(embeddings, embeddings)
    padded = -(-batch // panel) * panel
    rows = torch.empty_like(embeddings, dtype=dtype)
    panels = rows.new_empty((padded, channels)) if panel > 1 else None
    launch = row_launch(prepare_kernel, channels, BLOCK_M=panel)
    launch(padded, (embeddings, centre, rows, panels, centre_logits), batch)
    return Images(rows, rows if panels is None else panels)
