"""The transformer's blocks with int8 products, for a CPU. They need no calibration data.

The residual stream is float32, in a randomly rotated basis that is folded into the weights. There a
normalised token has no huge channels, so one fixed step rounds them all. The inputs of the other
two products are rotated too, and each token gets a step of its own.
"""

from functools import cache, partial
from typing import Any, Final

import numpy as np
import torch
import torch.nn.functional as nnf
from torch import Tensor, nn

from prefer_fast.encoders import int8, onednn
from prefer_fast.encoders.blocks import Attend, Linear, mlp_of
from prefer_fast.encoders.cores import a_core_each, on_one_core
from prefer_fast.ops.chunks import row_chunks
from prefer_fast.ops.packing import int8_steps, quantise

_CPU = torch.device("cpu")
_MIXED_CHANNELS: Final = 16  # as faithful as 64, in less time
_NORMED_STEP = 1 / 32  # which clips at four standard deviations
_ROUNDED_ZERO = onednn.INT8_ZERO + 0.5  # with this added, truncation rounds to the nearest level


@cache
def _rotation(width: int) -> Tensor:
    """An orthogonal matrix that keeps constant rows constant, so it commutes with a layer norm."""
    draws = np.random.default_rng(0).standard_normal((2, width, width), np.float32)
    draws[:, :, 0] = 1
    first, second = on_one_core(torch.linalg.qr, torch.from_numpy(draws)).Q  # for the same bits
    return onednn.linear(first.contiguous(), second.contiguous())


def _rotated(rows: Tensor) -> Tensor:
    """[..., width] in the rotated basis."""
    return onednn.linear(rows.contiguous(), _rotation(rows.shape[-1]))


def _truncate(levels: Tensor, out: Tensor) -> Tensor:
    np.copyto(out.numpy(), levels.numpy(), "unsafe")  # to uint8, four times as fast as torch
    return out


class _NormAndLinear:
    """Reads the rotated stream [N, width], and gives [N, out] in `dtype`."""

    def __init__(
        self,
        norm: nn.LayerNorm,
        weight: Tensor,
        bias: Tensor,
        dtype: torch.dtype,
        activation: onednn.Activation = "none",
    ) -> None:
        levels, scales = quantise(_rotated(weight * norm.weight))
        self.weights = onednn.Int8Weights(levels, scales * _NORMED_STEP)
        self.rest = bias + (weight * norm.bias).sum(1), activation, dtype
        gain, zero = (torch.full_like(norm.bias, n) for n in (1 / _NORMED_STEP, _ROUNDED_ZERO))
        self.norm = gain.shape, gain, zero, norm.eps

    def __call__(self, x: Tensor) -> Tensor:
        levels = nnf.layer_norm(x, *self.norm).clamp_(0, 255)
        return self.weights(_truncate(levels, torch.empty_like(x, dtype=torch.uint8)), *self.rest)


class _LinearIntoStream:
    """With `rotate`, the inputs' channels are first mixed in blocks."""

    def __init__(self, weight: Tensor, bias: Tensor, rotate: bool) -> None:
        self.mix = partial(int8.rotate, block=_MIXED_CHANNELS) if rotate else nn.Identity()
        weight = self.mix(_rotated(weight.T).T.contiguous())
        self.weights, self.inputs = onednn.Int8Weights(*quantise(weight)), weight.shape[1]
        self.bias = _rotated(bias[None])

    def add_to(self, stream: Tensor, x: Tensor) -> None:
        """Adds the product of x [N, in] to the rotated `stream`. May overwrite x."""
        levels, steps = x.new_empty(len(x), self.inputs, dtype=torch.uint8), []
        for rows in row_chunks(len(x), self.inputs, _CPU):
            piece = self.mix(x[rows]).float()
            steps.append(int8_steps(piece)[:, None])
            _truncate(piece.mul_(steps[-1].reciprocal()).add_(_ROUNDED_ZERO), levels[rows])
        stream.addcmul_(self.weights(levels), torch.cat(steps)).add_(self.bias)


class Int8Block:
    """As `Block`, on the rotated stream. Attention and the MLP's activations are in `dtype`."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        attention, self.heads = block.attn, block.attn.num_heads
        weight, bias = attention.in_proj_weight.clone(), attention.in_proj_bias.clone()
        # Attention only mixes tokens, so rotating each head's values rotates its output.
        values = weight.unflatten(0, (3, self.heads, -1))[2].mT, bias.view(3, self.heads, -1)[2]
        for part in values:
            part.copy_(_rotated(part))
        out = _rotated(attention.out_proj.weight.unflatten(1, (self.heads, -1))).flatten(1)
        self.qkv = _NormAndLinear(block.ln_1, weight, bias, dtype)
        self.out = _LinearIntoStream(out, attention.out_proj.bias, rotate=False)
        up, activation, down = mlp_of(block)
        self.up = _NormAndLinear(block.ln_2, *up, dtype, activation)
        self.down = _LinearIntoStream(*down, rotate=True)

    def __call__(self, x: Tensor, attend: Attend, rows: Tensor | None = None) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))
        attended, x = attend(qkv, rows is not None), x if rows is None else x[rows]
        self.out.add_to(x, attended)
        self.down.add_to(x, self.up(x))
        return x


def int8_layers(resblocks: Any, dtype: torch.dtype) -> tuple[Linear, list[Int8Block], Linear]:
    """Into the rotated basis, the blocks, and out of it again."""
    rotation = _rotation(len(resblocks[0].ln_1.weight))
    into, back = (Linear(matrix, None, _CPU, torch.float32) for matrix in (rotation, rotation.T))
    return into, a_core_each(lambda block: Int8Block(block, dtype), resblocks), back
