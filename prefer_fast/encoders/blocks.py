"""open_clip's transformer blocks, rearranged for inference. Both towers use them."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as nnf
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn

from prefer_fast.ops import onednn

Attend = Callable[[Tensor], Tensor]
"""Queries, keys and values [N, 3, heads, head width] -> what each token attends to [N, width]."""

_QUICK_GELU_SLOPE = 1.702


class Linear:
    """[N, in] -> [N, out], with what follows the product fused into it where the device can."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        activation: Literal["none", "swish", "gelu"] = "none",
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


class Block:
    """Products are in `dtype`. The residual stream, and the norms that read it, may be wider."""

    def __init__(
        self, block: Any, device: torch.device, dtype: torch.dtype, residual_dtype: torch.dtype
    ) -> None:
        attention, up, down = block.attn, block.mlp.c_fc, block.mlp.c_proj
        self.heads = attention.num_heads
        self.norm_1 = Norm(block.ln_1, device, residual_dtype, dtype)
        self.norm_2 = Norm(block.ln_2, device, residual_dtype, dtype)
        self.qkv = Linear(attention.in_proj_weight, attention.in_proj_bias, device, dtype)
        self.out = Linear(attention.out_proj.weight, attention.out_proj.bias, device, dtype)
        # QuickGELU(x) = swish(slope * x) / slope: one pass instead of three.
        quick = isinstance(block.mlp.gelu, QuickGELU)
        slope = _QUICK_GELU_SLOPE if quick else 1.0
        up_weight, up_bias = up.weight.float() * slope, up.bias.float() * slope
        self.up = Linear(up_weight, up_bias, device, dtype, "swish" if quick else "gelu")
        self.down = Linear(down.weight.float() / slope, down.bias, device, dtype)

    def __call__(self, x: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        """[N, width] -> [N, width], or only the given rows of it. Overwrites `x`."""
        attended = attend(self.qkv(self.norm_1(x)).unflatten(1, (3, self.heads, -1)))
        if rows is not None:
            x, attended = x[rows], attended[rows]
        x += self.out(attended)
        x += self.down(self.up(self.norm_2(x)))
        return x


class PooledTransformer:
    """The blocks, the last norm and the projection, computing only what the pooled rows need."""

    def __init__(
        self,
        transformer: Any,
        norm: nn.LayerNorm,
        projection: Tensor,
        device: torch.device,
        dtype: torch.dtype,
        residual_dtype: torch.dtype,
    ) -> None:
        self.blocks = [
            Block(block, device, dtype, residual_dtype) for block in transformer.resblocks
        ]
        self.norm = Norm(norm, device, residual_dtype, dtype)
        self.project = Linear(projection.T, None, device, dtype)

    @staticmethod
    def fits(transformer: Any, projection: object) -> bool:
        """Whether these are the plain blocks that `Block` reproduces."""
        return isinstance(projection, Tensor) and all(
            type(block) is ResidualAttentionBlock
            and type(block.ls_1) is nn.Identity
            and type(block.mlp.c_fc) is nn.Linear
            and isinstance(block.ln_1, nn.LayerNorm)
            and (
                isinstance(block.mlp.gelu, QuickGELU)
                or (type(block.mlp.gelu) is nn.GELU and block.mlp.gelu.approximate == "none")
            )
            for block in transformer.resblocks
        )

    def __call__(self, x: Tensor, attend: Attend, pooled_rows: Tensor) -> Tensor:
        """Tokens [N, width] and the rows to pool [P] -> features [P, F]."""
        for block in self.blocks[:-1]:
            x = block(x, attend)
        return self.project(self.norm(self.blocks[-1](x, attend, pooled_rows)))
