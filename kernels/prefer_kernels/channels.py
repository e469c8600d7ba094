"""Choose the channels of one class in registers: by elbow, by budget or by standard error."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefer_kernels.casts import rounded
from prefer_kernels.launch import Launch
from prefer_kernels.ordering import INT32_MAX, from_ordinal, ordinal, sorted_best


@cache
def row_launch(kernel: Any, channels: int, **constants: object) -> Launch:
    """For a kernel that holds a whole class at once, eight channels a thread."""
    width = max(32, triton.next_power_of_2(channels))
    warps = min(16, max(1, width // 256))
    return Launch(kernel, warps, 1, 16 // warps, F=channels, WIDTH=width, **constants)


@triton.jit
def best_channels(merit: tl.tensor, budget: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The mask, [WIDTH], of the `budget` best of F channels; the chord rule counts if it is 0."""
    WIDTH: tl.constexpr = merit.shape[0]
    place = tl.arange(0, WIDTH)
    keys = tl.where(place < F, ordinal(merit), -INT32_MAX - 1)
    ranked = tl.reshape(sorted_best(tl.reshape(keys, [1, WIDTH]), WIDTH, True), [WIDTH])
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
    mask, weights, counts = outputs
    channel = tl.arange(0, signal.shape[0])
    folded = rounded(tl.where(kept, signal, 0.0), weights.dtype.element_ty)
    tl.store(mask + row * F + channel, kept, channel < F)
    tl.store(weights + row * F + channel, folded, channel < F)
    tl.store(counts + row, tl.sum(kept.to(tl.int32)).to(tl.int64))


@triton.jit(do_not_specialize=["budget"])
def select_kernel(
    embeddings: tl.tensor,
    evidence: tl.tensor,
    steps: tl.tensor,
    centre: tl.tensor,
    budgets: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    budget: tl.tensor,
    F: tl.constexpr,
    WIDTH: tl.constexpr,
    RANKED: tl.constexpr,
) -> None:
    # Last class first: the end of the summary was written last, and may still be in the L2 cache.
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    channel = tl.arange(0, WIDTH)
    real = channel < F
    signal = tl.load(embeddings + row * F + channel, real, 0.0).to(tl.float32)
    if centre is None:
        merit = tl.load(evidence + row * F + channel, real, 0.0)
    else:
        signal -= tl.load(centre + channel, real, 0.0)
        merit = tl.abs(signal)
    if budgets is not None:
        budget = tl.load(budgets + row).to(tl.int32)
    if RANKED:
        kept = best_channels(merit, budget, F)
    else:
        error = tl.load(evidence + row * F + channel, real, 0)
        if steps is not None:
            error = error.to(tl.uint16, bitcast=True).to(tl.float32) * tl.load(steps + row)
        kept = merit > error
    store_selection((mask, weights, counts), row, signal, kept, F)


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
    steps: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Mask, weights and counts from contiguous [C, F]: by `stable` given a centre, else `paper`.

    With `steps` [C], the evidence is unsigned 16-bit counts of them.
    """
    outputs = empty_selection(embeddings, dtype)
    classes, channels = embeddings.shape
    budgets, shared = (budget, 0) if isinstance(budget, Tensor) else (None, budget or 0)
    launch = row_launch(select_kernel, channels, RANKED=centre is None or budget is not None)
    launch(classes, (embeddings, evidence, steps, centre, budgets, *outputs), shared)
    return outputs
