"""The one pass over [C, D, F], and what each method makes of it while it is in registers.

`text` is a contiguous [C, F]; `domains` is [C, D, F] with any strides. Each launcher also returns
a scalar that is not zero where an input was not finite.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefer_kernels.gpu.channels import (
    best_channels,
    empty_selection,
    select,
    store_selection,
)
from prefer_kernels.gpu.launch import row_launch

# To fill any GPU several times over. Past that, a program takes more classes than one.
ENOUGH_PROGRAMS = 4096


@triton.jit
def _moments(
    inputs: tl.tuple, layout: tl.tuple, row: tl.tensor, F: tl.constexpr, BLOCK_F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A class's own embedding, and its sum and variance over domains: float32 [BLOCK_F] each."""
    text_ptr, domains_ptr, not_finite_ptr = inputs
    count, class_stride, domain_stride, channel_stride = layout
    STEP: tl.constexpr = 8 if BLOCK_F <= 2048 else 2
    channel = tl.arange(0, BLOCK_F)
    real = channel < F
    own = tl.load(text_ptr + row * F + channel, real, 0.0).to(tl.float32)
    first = domains_ptr + row * class_stride + channel.to(tl.int64) * channel_stride
    # Measuring from the first domain stops a large mean from swamping a small spread.
    origin = tl.load(first, real, 0.0, eviction_policy="evict_first").to(tl.float32)
    sums = tl.zeros([BLOCK_F], tl.float32)
    squares = tl.zeros([BLOCK_F], tl.float32)
    start = 1
    while start < count:
        domain = start + tl.arange(0, STEP)[:, None]
        at = first[None, :] + domain.to(tl.int64) * domain_stride
        block = tl.load(at, (domain < count) & real[None, :], 0.0, eviction_policy="evict_first")
        offsets = tl.where(domain < count, block.to(tl.float32) - origin[None, :], 0.0)
        sums += tl.sum(offsets, 0)
        squares += tl.sum(offsets * offsets, 0)
        start += STEP
    total = origin * count + sums
    variance = tl.maximum(squares - sums * sums / count, 0.0) / tl.maximum(count - 1, 1)
    finite = tl.abs(own) + tl.abs(total) + squares < float("inf")
    tl.store(not_finite_ptr, 1, tl.min(finite.to(tl.int32)) == 0)
    return own, total, variance


@triton.jit(do_not_specialize=["count", "budget"])
def scores_kernel(
    text_ptr: tl.tensor,
    domains_ptr: tl.tensor,
    not_finite_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    count: tl.tensor,
    class_stride: tl.tensor,
    domain_stride: tl.tensor,
    channel_stride: tl.tensor,
    budget: tl.tensor,
    F: tl.constexpr,
    BLOCK_F: tl.constexpr,
    SCORE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    layout = (count, class_stride, domain_stride, channel_stride)
    own, total, variance = _moments(
        (text_ptr, domains_ptr, not_finite_ptr), layout, row, F, BLOCK_F
    )
    merit = tl.full([BLOCK_F], 1.0, tl.float32)
    if SCORE != "variance":
        merit = own * total
    if SCORE != "similarity":
        merit *= tl.exp(-variance)
    if scores_ptr is None:
        store_selection(
            (mask_ptr, weights_ptr, counts_ptr), row, own, best_channels(merit, budget, F), F
        )
    else:
        channel = tl.arange(0, BLOCK_F)
        tl.store(scores_ptr + row * F + channel, merit, channel < F)


@triton.jit(do_not_specialize=["count", "classes"])
def ensemble_kernel(
    text_ptr: tl.tensor,
    domains_ptr: tl.tensor,
    not_finite_ptr: tl.tensor,
    ensembles_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    error_scales_ptr: tl.tensor,
    partial_means_ptr: tl.tensor,
    count: tl.tensor,
    class_stride: tl.tensor,
    domain_stride: tl.tensor,
    channel_stride: tl.tensor,
    classes: tl.tensor,
    F: tl.constexpr,
    BLOCK_F: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    layout = (count, class_stride, domain_stride, channel_stride)
    channel = tl.arange(0, BLOCK_F)
    running = tl.zeros([BLOCK_F], tl.float32)
    per_program = tl.cdiv(classes, tl.num_programs(0))
    row = program * per_program
    while row < tl.minimum((program + 1) * per_program, classes):
        own, total, variance = _moments(
            (text_ptr, domains_ptr, not_finite_ptr), layout, row, F, BLOCK_F
        )
        total += own
        unit = total / tl.maximum(tl.sqrt_rn(tl.sum(total * total)), 1e-12)
        tl.store(ensembles_ptr + row * F + channel, unit, channel < F)
        if errors_ptr is not None:
            error = tl.sqrt(variance / count)
            if error_scales_ptr is not None:
                error_scale = tl.maximum(tl.max(error) / 65535, 1e-30)
                tl.store(error_scales_ptr + row, error_scale)
                error = (error / error_scale + 0.5).to(tl.uint16).to(tl.int16, bitcast=True)
            tl.store(errors_ptr + row * F + channel, error, channel < F)
        running += unit
        row += 1
    # This program's part of the mean, which spares a second read of the ensembles.
    tl.store(partial_means_ptr + program * F + channel, running / classes, channel < F)


def scores(text: Tensor, domains: Tensor, score: str) -> tuple[Tensor, Tensor]:
    """The paper's scores, float32 [C, F]."""
    out = text.new_empty(text.shape, dtype=torch.float32)
    return out, _launch_scores(text, domains, score, (out, None, None, None), 0)


def select_by_scores(
    text: Tensor, domains: Tensor, score: str, budget: int | None
) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """The whole of `paper` in one kernel: mask, weights and counts."""
    outputs = empty_selection(text, text.dtype)
    return outputs, _launch_scores(text, domains, score, (None, *outputs), budget or 0)


def _launch_scores(
    text: Tensor, domains: Tensor, score: str, outputs: tuple[Tensor | None, ...], budget: int
) -> Tensor:
    classes, count, channels = domains.shape
    not_finite = text.new_zeros((), dtype=torch.int32)
    launch = row_launch(scores_kernel, channels, SCORE=score)
    launch(classes, (text, domains, not_finite, *outputs), count, *domains.stride(), budget)
    return not_finite


def ensemble(
    text: Tensor, domains: Tensor, with_errors: bool
) -> tuple[tuple[Tensor, Tensor | None, Tensor], Tensor]:
    """Ensembles and their standard errors, float32 [C, F], and the mean ensemble [F]."""
    errors = text.new_empty(text.shape, dtype=torch.float32) if with_errors else None
    ensembles, mean, not_finite = _launch_ensemble(text, domains, errors, None)
    return (ensembles, errors, mean), not_finite


def select_by_errors(
    text: Tensor, domains: Tensor
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """The whole of `stable` without a budget: mask, weights, counts and centre.

    Between the two kernels a standard error is a 16-bit multiple of its class's scale. That is
    about as fine as the float32 signal it is compared with, and saves a twentieth of the traffic.
    """
    errors = text.new_empty(text.shape, dtype=torch.int16)
    error_scales = text.new_empty(len(text), dtype=torch.float32)
    ensembles, centre, not_finite = _launch_ensemble(text, domains, errors, error_scales)
    return (*select(ensembles, errors, centre, None, text.dtype, error_scales), centre), not_finite


def _launch_ensemble(
    text: Tensor, domains: Tensor, errors: Tensor | None, error_scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    classes, count, channels = domains.shape
    programs = triton.cdiv(classes, min(32, max(1, classes // ENOUGH_PROGRAMS)))
    ensembles = text.new_empty(text.shape, dtype=torch.float32)
    partial_means = ensembles.new_empty((programs, channels))
    not_finite = text.new_zeros((), dtype=torch.int32)
    tensors = (text, domains, not_finite, ensembles, errors, error_scales, partial_means)
    row_launch(ensemble_kernel, channels)(programs, tensors, count, *domains.stride(), classes)
    return ensembles, partial_means.sum(0), not_finite
