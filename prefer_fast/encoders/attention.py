"""Attention, by whichever route is faster for the device and the type."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from prefer_fast.ops import onednn


def is_by_products(queries: Tensor) -> bool:
    """In bfloat16 on a CPU, two plain products are twice as fast as torch's fused attention."""
    return queries.dtype == torch.bfloat16 and onednn.serves(queries.device, queries.dtype)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each is [B, heads, tokens, head width], as is the result. `mask` is added to the scores."""
    if is_by_products(queries):
        # Operands laid out as oneDNN wants them, with a scale that makes `exp2` serve for `exp`.
        queries, keys, values = (part.contiguous() for part in (queries, keys, values))
        scores = (queries * (queries.shape[-1] ** -0.5 / math.log(2))) @ keys.mT
        # A softmax that subtracts no maximum takes a third of the time, unless it overflows.
        weights = (scores if mask is None else scores.add_(mask)).exp2_()
        sums = weights.sum(-1, keepdim=True)
        if 1e-30 < sums.min().item() <= sums.max().item() < 1e30:
            return (weights @ values).div_(sums)
    return scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
