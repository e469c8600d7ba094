"""Attention, by whichever route is faster for the device and the type."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from prefer_fast.encoders import onednn


def is_by_products(queries: Tensor) -> bool:
    """In bfloat16 on a CPU, two plain products are twice as fast as torch's fused attention."""
    return queries.dtype == torch.bfloat16 and onednn.serves(queries.device, queries.dtype)


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each is [B, heads, tokens, head width], as is the result. `mask` is added to the scores."""
    if is_by_products(queries):
        # Operands laid out as oneDNN wants them, with a scale that makes `exp2` serve for `exp`.
        scale = queries.shape[-1] ** -0.5 / math.log(2)
        scaled = torch.mul(queries, scale, out=queries.new_empty(queries.shape))
        scores = scaled @ keys.contiguous().mT
        # A softmax that subtracts no maximum takes a third of the time, unless it overflows.
        weights = (scores if mask is None else scores.add_(mask)).exp2_()
        sums = weights.sum(-1, keepdim=True)
        if 1e-30 < sums.min().item() <= sums.max().item() < 1e30:
            # With each token's heads together, as the next product reads them.
            out = scaled.view(scaled.transpose(1, 2).shape).transpose(1, 2)
            return torch.div(weights @ values.contiguous(), sums, out=out)
    return scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
