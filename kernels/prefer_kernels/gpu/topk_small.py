"""Top-k in one kernel, for vocabularies so small that one tile holds every class."""

import triton
import triton.language as tl

from prefer_kernels.gpu.casts import at_run_time
from prefer_kernels.gpu.images import measure, normalising
from prefer_kernels.gpu.ordering import best_keys, make_keys
from prefer_kernels.gpu.products import tile_logits
from prefer_kernels.gpu.softmax import LOWEST, absorb_partials, store_answer


@triton.jit(do_not_specialize=["batch", "k"])
def small_kernel(
    images_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    best_indices_ptr: tl.tensor,
    best_logits_ptr: tl.tensor,
    probabilities_ptr: tl.tensor,
    normalisers_ptr: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    F: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    K: tl.constexpr,
) -> None:
    first_row = tl.program_id(0) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    if centre_ptr is None:
        factors, centre_logits = None, 0.0
    else:
        factors, centre_logits = _normalising_rows(images_ptr, centre_ptr, rows, batch, F)
    columns = tl.arange(0, BLOCK_N)
    weights = (values_ptr, indices_ptr, scales_ptr, mask_ptr)
    logits = tile_logits(
        images_ptr, weights, first_row, batch, columns, classes, F, SLOTS, BLOCK_M, BLOCK_K, factors
    )
    real = columns[None, :] < classes
    no_peak = tl.full([BLOCK_M, 1], LOWEST, tl.float32)
    _, total = absorb_partials(no_peak, 0.0, tl.where(real, logits, float("-inf")), 1.0, scale)
    best = best_keys(make_keys(logits, columns[None, :], real), k, K, True)
    outputs = (best_indices_ptr, best_logits_ptr, probabilities_ptr, normalisers_ptr)
    store_answer(outputs, rows, batch, best, total, centre_logits, k, scale, bias)


@triton.jit
def _normalising_rows(
    images_ptr: tl.tensor, centre_ptr: tl.tensor, rows: tl.tensor, batch: tl.tensor, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`normalising` for the images `rows` [M, 1], a block of channels at a time."""
    BLOCK_F: tl.constexpr = 512
    squares, on_centre = tl.zeros(rows.shape, tl.float64), tl.zeros(rows.shape, tl.float32)
    for start in range(0, at_run_time(F), BLOCK_F):
        channel = start + tl.arange(0, BLOCK_F)[None, :]
        live = (rows < batch) & (channel < F)
        block = tl.load(images_ptr + rows.to(tl.int64) * F + channel, live, 0.0).to(tl.float32)
        more_squares, more_on_centre = measure(block, tl.load(centre_ptr + channel, channel < F, 0))
        squares += more_squares
        on_centre += more_on_centre
    return normalising(squares, on_centre)
