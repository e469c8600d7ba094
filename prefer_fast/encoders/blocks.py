"""open_clip's transformer blocks, rearranged for inference. Both towers use them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as nnf
from torch import Tensor, nn

from prefer_fast.encoders import onednn

Attend = Callable[[Tensor, bool], Tensor]
"""Queries, keys and values [N, 3, heads, head width] -> what each token attends to [N, width].

With True, only the rows that the tower pools.
"""

Affine = tuple[Tensor, Tensor]  # a weight [out, in] and a bias [out]

_QUICK_GELU_SLOPE = 1.702


class Linear:
    """[N, in] -> [N, out], with what follows the product fused into it where the device can."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        activation: onednn.Activation = "none",
    ) -> None:
        self.onednn = onednn.serves(device, dtype)
        self.activation = activation
        self.weight = weight.to(device, dtype).contiguous()
        self.bias = None if bias is None else bias.to(device, dtype)
        if self.onednn:
            self.weight = onednn.pack_linear(self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        if self.onednn:
            return onednn.linear(x, self.weight, self.bias, self.activation)
        x = nnf.linear(x, self.weight, self.bias)
        if self.activation == "swish":
            return nnf.silu(x, inplace=True)
        return nnf.gelu(x) if self.activation == "gelu" else x


class Norm:
    """A layer norm that reads `dtype` and gives `out_dtype`."""

    def __init__(
        self, norm: nn.LayerNorm, device: torch.device, dtype: torch.dtype, out_dtype: torch.dtype
    ) -> None:
        self.weight, self.bias = norm.weight.to(device, dtype), norm.bias.to(device, dtype)
        self.eps, self.out_dtype = norm.eps, out_dtype

    def __call__(self, x: Tensor) -> Tensor:
        normed = nnf.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return normed.to(self.out_dtype)


def mlp_of(block: Any) -> tuple[Affine, onednn.Activation, Affine]:
    """Two layers, with an activation between them that oneDNN can fuse."""
    up, down = block.mlp.c_fc, block.mlp.c_proj
    if isinstance(block.mlp.gelu, nn.GELU):
        return (up.weight, up.bias), "gelu", (down.weight, down.bias)
    # QuickGELU(x) = swish(slope * x) / slope: one pass instead of three.
    slope = _QUICK_GELU_SLOPE
    return (up.weight * slope, up.bias * slope), "swish", (down.weight / slope, down.bias)


class Block:
    """Products are in `dtype`. The residual stream, and the norms that read it, may be wider."""

    def __init__(
        self, block: Any, device: torch.device, dtype: torch.dtype, residual_dtype: torch.dtype
    ) -> None:
        attention = block.attn
        self.heads = attention.num_heads
        self.norm_1 = Norm(block.ln_1, device, residual_dtype, dtype)
        self.norm_2 = Norm(block.ln_2, device, residual_dtype, dtype)
        self.qkv = Linear(attention.in_proj_weight, attention.in_proj_bias, device, dtype)
        self.out = Linear(attention.out_proj.weight, attention.out_proj.bias, device, dtype)
        up, activation, down = mlp_of(block)
        self.up, self.down = Linear(*up, device, dtype, activation), Linear(*down, device, dtype)

    def __call__(self, x: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """[N, width] -> [N, width], or only the pooled `rows` of it. Overwrites `x`."""
        qkv = self.qkv(self.norm_1(x)).unflatten(1, (3, self.heads, -1))
        attended, x = attend(qkv, rows is not None), x if rows is None else x[rows]
        x += self.out(attended)
        x += self.down(self.up(self.norm_2(x)))
        return x
