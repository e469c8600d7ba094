"""A tower's stack of blocks, in floats or in int8."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prefer_fast.encoders.blocks import Attend, Block, Linear, Norm
from prefer_fast.encoders.int8_blocks import int8_layers
from prefer_fast.encoders.precision import attention_dtype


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
        self.blocks: Sequence[Callable[..., Tensor]]
        self.enter: Callable[[Tensor], Tensor] = nn.Identity()
        self.leave: Callable[[Tensor], Tensor] = nn.Identity()
        if dtype == torch.int8:
            layers = int8_layers(transformer.resblocks, attention_dtype(dtype))
            (self.enter, self.blocks, self.leave), dtype = layers, residual_dtype
        else:
            self.blocks = [Block(b, device, dtype, residual_dtype) for b in transformer.resblocks]
        self.norm = Norm(norm, device, residual_dtype, dtype)
        self.project = Linear(projection.T, None, device, dtype)

    @staticmethod
    def fits(transformer: Any, projection: object) -> bool:
        """Whether these are the plain blocks that `Block` reproduces."""
        from open_clip.transformer import QuickGELU, ResidualAttentionBlock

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
        x = self.enter(x)
        for block in self.blocks[:-1]:
            x = block(x, attend)
        return self.project(self.norm(self.leave(self.blocks[-1](x, attend, pooled_rows))))
