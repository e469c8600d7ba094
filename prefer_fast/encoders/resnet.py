"""CLIP's ResNet with its batch norms folded away and its pooling cut to the one query it uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as nnf
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from prefer_fast.encoders import onednn
from prefer_fast.encoders.blocks import Linear
from prefer_fast.encoders.cores import on_one_core
from prefer_fast.encoders.precision import INPUT_DTYPE, own_precision
from prefer_fast.encoders.winograd import Winograd

_PROBE_SIDE = 96
_NORM_PARTS = "running_mean", "running_var", "weight", "bias"


class _Convolution:
    """A convolution, its batch norm and a ReLU, channels last."""

    def __init__(
        self, conv: Any, norm: Any, device: torch.device, dtype: torch.dtype, relu: bool = True
    ) -> None:
        self.stride, self.padding, self.relu = conv.stride, conv.padding, relu
        by_onednn = onednn.serves(device, dtype)
        weight, self.bias, self.norm = conv.weight, None, None
        if by_onednn or dtype == torch.float32:
            statistics = norm.running_mean, norm.running_var, norm.eps
            weight, bias = fuse_conv_bn_weights(weight, None, *statistics, norm.weight, norm.bias)
            # Rounding the bias too would double the error.
            self.bias = bias.detach().to(device, torch.float32)
        else:
            # Folded weights lose accuracy in 16 bits, and a GPU takes a pass for the bias anyway.
            parts = {name: getattr(norm, name).to(device) for name in _NORM_PARTS}
            self.norm = partial(nnf.batch_norm, **parts, eps=norm.eps)
        self.weight = weight.detach().to(device, dtype, memory_format=torch.channels_last)
        self.fused, self.rounded_off = None, None
        if by_onednn:
            self.fused = onednn.Convolution(
                self.weight, self.bias, conv, "relu" if relu else "none"
            )
            if dtype != torch.float32:
                self.rounded_off = (weight - weight.to(dtype)).detach().sum((2, 3))

    def _correct_bias(self, rounded_off: Tensor, probe: Tensor) -> None:
        """Inputs follow a ReLU, so most of what rounded weights lose is the same for any image."""
        assert self.bias is not None
        self.bias += (rounded_off * probe.mean((0, 2, 3), dtype=torch.float32)).sum(1)
        self.rounded_off = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A `residual` is added before the ReLU, and may be overwritten."""
        if self.rounded_off is not None:
            self._correct_bias(self.rounded_off, x)
        if self.fused:
            return self.fused(x, residual)
        x = nnf.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        x = x if self.norm is None else self.norm(input=x)
        x = x if residual is None else x.add_(residual)
        return x.relu_() if self.relu else x


class _Bottleneck:
    def __init__(self, block: Any, device: torch.device, dtype: torch.dtype) -> None:
        fold = partial(_Convolution, device=device, dtype=dtype)
        self.narrow, spatial = fold(block.conv1, block.bn1), fold(block.conv2, block.bn2)
        self.spatial: Callable[[Tensor], Tensor] = spatial
        if spatial.fused and Winograd.fits(block.conv2, dtype):
            self.spatial = Winograd(spatial.fused)
        self.widen = fold(block.conv3, block.bn3)
        self.pool = block.avgpool
        self.shortcut = block.downsample and fold(*block.downsample[-2:], relu=False)

    def __call__(self, x: Tensor) -> Tensor:
        narrowed = self.pool(self.spatial(self.narrow(x)))
        return self.widen(narrowed, self.shortcut(self.pool(x)) if self.shortcut else x)


def _probe() -> Tensor:
    """Normalised pixels [1, 3, H, W] of noise, with as much of each scale as a photograph has."""
    draws = torch.Generator().manual_seed(0)
    noise = torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE, dtype=torch.float32, device="cpu")
    for side in (3, 6, 12, 24, 48):
        octave = torch.randn(1, 3, side, side, generator=draws, dtype=torch.float32, device="cpu")
        noise += nnf.interpolate(octave, _PROBE_SIDE, mode="bilinear")
    return noise / 2


class FoldedResNet:
    """Normalised pixels [B, 3, H, W] -> features [B, F]."""

    def __init__(self, visual: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.input_layer = _Convolution(visual.conv1, visual.bn1, device, INPUT_DTYPE)
        stem = (visual.conv2, visual.bn2), (visual.conv3, visual.bn3)
        stages = visual.layer1, visual.layer2, visual.layer3, visual.layer4
        self.layers: list[Callable[[Tensor], Tensor]] = [
            *(_Convolution(conv, norm, device, dtype) for conv, norm in stem),
            nn.AvgPool2d(2),
            *(_Bottleneck(block, device, dtype) for stage in stages for block in stage),
        ]
        if dtype != torch.float32 and onednn.serves(device, dtype):
            with own_precision(device):
                on_one_core(self._convolve, _probe())  # each layer's first input corrects its bias
        pool = visual.attnpool
        self.positions = pool.positional_embedding.to(device, dtype)
        self.query, self.project = (
            Linear(linear.weight, linear.bias, device, dtype)
            for linear in (pool.q_proj, pool.c_proj)
        )
        # Copied, since MKL's sums depend on alignment, and a mapped checkpoint's is arbitrary.
        self.keys, self.values = (
            linear.weight.to(device, dtype, copy=True).unflatten(0, (pool.num_heads, -1))
            for linear in (pool.k_proj, pool.v_proj)
        )
        self.value_bias = pool.v_proj.bias.to(device, dtype)

    @staticmethod
    def fits(model: Any) -> bool:
        import open_clip

        return (
            type(model) in (open_clip.CLIP, open_clip.CustomTextCLIP)
            and type(model.visual) is open_clip.modified_resnet.ModifiedResNet
            and type(model.visual.bn1) is nn.BatchNorm2d
        )

    def _convolve(self, pixels: Tensor) -> Tensor:
        x = self.input_layer(pixels.contiguous(memory_format=torch.channels_last)).to(self.dtype)
        for layer in self.layers:
            x = layer(x)
        return x

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self._convolve(pixels).flatten(2).transpose(1, 2)
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + self.positions
        # With one query, the key and value projections move from the tokens onto that query.
        # The keys' bias adds the same to every score, so it drops out.
        heads, head_width, _ = self.keys.shape
        query = self.query(x[:, 0].contiguous()).unflatten(1, (heads, -1)) * head_width**-0.5
        weights = (torch.einsum("bhd,hdc->bhc", query, self.keys) @ x.mT).softmax(-1)
        pooled = torch.einsum("bhc,hdc->bhd", weights @ x, self.values)
        return self.project(pooled.flatten(1) + self.value_bias)
