"""Choose the channels of one class in registers: by elbow, by budget or by standard error."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefer_kernels.gpu.casts import rounded
from prefer_kernels.gpu.launch import row_launch
from prefer_kernels.gpu.ordering import INT32_MAX, from_ordinal, ordinal, sorted_best
from prefer_kernels.weights import NOISE_CEILING

_NOISE_CEILING = tl.constexpr(NOISE_CEILING)


@triton.jit
def best_channels(merit: tl.tensor, budget: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The mask, [BLOCK_F], of the `budget` best of F channels; the chord rule counts if it is 0."""
    BLOCK_F: tl.constexpr = merit.shape[0]
    place = tl.arange(0, BLOCK_F)
    keys = tl.where(place < F, ordinal(merit), -INT32_MAX - 1)
    ranked = tl.reshape(sorted_best(tl.reshape(keys, [1, BLOCK_F]), BLOCK_F, True), [BLOCK_F])
    count = budget
    if budget == 0:
        first = from_ordinal(tl.max(keys))
        fall = first - from_ordinal(tl.sum(tl.where(place == F - 1, ranked, 0)))
        gaps = (first - from_ordinal(ranked)) * (F - 1) - fall * place
        # The last point is on the chord by definition, so rounding must not let it win.
        gaps = tl.where(place < F - 1, gaps, 0.0)
        elbow = tl.min(tl.where(gaps == tl.max(gaps), place, F - 1))
        count = tl.where(fall == 0, F, elbow + 1)
    threshold = tl.sum(tl.where(place == count - 1, ranked, 0))
    above, tied = keys > threshold, keys == threshold
    room = count - tl.sum(above.to(tl.int32))
    return above | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= room))


@triton.jit
def store_selection(
    outputs: tl.tuple, row: tl.tensor, signal: tl.tensor, kept: tl.tensor, F: tl.constexpr
) -> None:
    mask_ptr, weights_ptr, counts_ptr = outputs
    channel = tl.arange(0, signal.shape[0])
    folded = rounded(tl.where(kept, signal, 0.0), weights_ptr.dtype.element_ty)
    tl.store(mask_ptr + row * F + channel, kept, channel < F)
    tl.store(weights_ptr + row * F + channel, folded, channel < F)
    tl.store(counts_ptr + row, tl.sum(kept.to(tl.int32)).to(tl.int64))


@triton.jit(do_not_specialize=["budget"])
def select_kernel(
    embeddings_ptr: tl.tensor,
    evidence_ptr: tl.tensor,
    error_scales_ptr: tl.tensor,
    centre_ptr: tl.tensor,
    budgets_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    budget: tl.tensor,
    F: tl.constexpr,
    BLOCK_F: tl.constexpr,
    RANKED: tl.constexpr,
) -> None:
    # Last class first: the end of the summary was written last, and may still be in the L2 cache.
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    channel = tl.arange(0, BLOCK_F)
    real = channel < F
    signal = tl.load(embeddings_ptr + row * F + channel, real, 0.0).to(tl.float32)
    if centre_ptr is None:
        merit = tl.load(evidence_ptr + row * F + channel, real, 0.0)
    else:
        signal -= tl.load(centre_ptr + channel, real, 0.0)
        merit = tl.abs(signal)
    if budgets_ptr is not None:
        budget = tl.load(budgets_ptr + row).to(tl.int32)
    if RANKED:
        kept = best_channels(merit, budget, F)
    else:
        error = tl.load(evidence_ptr + row * F + channel, real, 0)
        if error_scales_ptr is not None:
            multiples = error.to(tl.uint16, bitcast=True).to(tl.float32)
            error = multiples * tl.load(error_scales_ptr + row)
        kept = merit > tl.minimum(error, tl.sqrt(tl.sum(signal * signal) / F) * _NOISE_CEILING)
    store_selection((mask_ptr, weights_ptr, counts_ptr), row, signal, kept, F)


def empty_selection(like: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    mask = like.new_empty(like.shape, dtype=torch.bool)
    counts = like.new_empty(len(like), dtype=torch.int64)
    return mask, torch.empty_like(mask, dtype=dtype), counts


def select(
    embeddings: Tensor,
    evidence: Tensor,
    centre: Tensor | None,
    budget: Tensor | int | None,
    dtype: torch.dtype,
    error_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Mask, weights and counts from contiguous [C, F]: by `stable` given a centre, else `paper`.

    With `error_scales` [C], the evidence is unsigned 16-bit multiples of them.
    """
    outputs = empty_selection(embeddings, dtype)
    classes, channels = embeddings.shape
    budgets, shared = (budget, 0) if isinstance(budget, Tensor) else (None, budget or 0)
    launch = row_launch(select_kernel, channels, RANKED=centre is None or budget is not None)
    launch(classes, (embeddings, evidence, error_scales, centre, budgets, *outputs), shared)
    return outputs
