"""The parts of a softmax that the top-k kernels share.

A partial softmax is a peak (an unscaled logit) and a total: the sum of exp(scale * (logit - peak)).
"""

import triton
import triton.language as tl

from prefer_kernels.gpu.ordering import key_index, key_value

# The peak of nothing. Minus infinity would turn the difference of two such peaks into NaN.
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def relative_weight(logits: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # Subtracting first keeps the peak's own weight at exactly one, however large the logits.
    return tl.exp2((logits - peak) * (scale * 1.4426950408889634))


@triton.jit
def absorb_partials(
    peak: tl.tensor, total: tl.tensor, peaks: tl.tensor, totals: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Update a peak and its total, [R, 1], with more of them along each row of [R, N]."""
    raised = tl.maximum(peak, tl.max(peaks, 1, keep_dims=True))
    more = tl.sum(totals * relative_weight(peaks, raised, scale), 1, keep_dims=True)
    return raised, total * relative_weight(peak, raised, scale) + more


@triton.jit
def store_answer(
    outputs: tl.tuple,
    rows: tl.tensor,
    batch: tl.tensor,
    best: tl.tensor,
    total: tl.tensor,
    centre_logits: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
) -> None:
    """Write the results of images `rows` [M, 1] from their keys [M, K] and totals [M, 1].

    An image's centre logit is common to all classes. With a `bias`, probabilities are sigmoids.
    """
    indices_ptr, logits_ptr, probabilities_ptr, normalisers_ptr = outputs
    values = key_value(best)
    peak = key_value(tl.max(best, 1, keep_dims=True))
    common = centre_logits * scale if bias is None else centre_logits * scale + bias
    logits = values * scale + common
    if bias is None:
        probabilities = relative_weight(values, peak, scale) / total
    else:
        probabilities = tl.sigmoid(logits)
    rank = tl.arange(0, best.shape[1])[None, :]
    offsets = rows.to(tl.int64) * k + rank
    live = (rows < batch) & (rank < k)
    tl.store(indices_ptr + offsets, key_index(best).to(tl.int64), live)
    tl.store(logits_ptr + offsets, logits, live)
    tl.store(probabilities_ptr + offsets, probabilities, live)
    tl.store(normalisers_ptr + rows, peak * scale + tl.log(total) + common, rows < batch)
