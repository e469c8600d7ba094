"""CLIP's ResNet with its batch norms folded away and its pooling cut to the one query it uses."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as nnf
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from prefer_fast.encoders.blocks import Linear
from prefer_fast.encoders.precision import INPUT_DTYPE
from prefer_fast.encoders.winograd import Winograd
from prefer_fast.ops import onednn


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
            self.bias = bias.detach().to(device, dtype)
        else:
            # Folded weights lose accuracy in 16 bits, and a GPU takes a pass for the bias anyway.
            self.norm = copy.deepcopy(norm).to(device)
        self.weight = weight.detach().to(device, dtype, memory_format=torch.channels_last)
        self.fused = None
        if by_onednn:
            self.fused = onednn.Convolution(
                self.weight, self.bias, conv, "relu" if relu else "none"
            )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A `residual` is added before the ReLU, and may be overwritten."""
        if self.fused:
            return self.fused(x, residual)
        x = nnf.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        x = x if self.norm is None else self.norm(x)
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
        self.shortcut = block.downsample and fold(*block.downsample[1:], relu=False)

    def __call__(self, x: Tensor) -> Tensor:
        narrowed = self.pool(self.spatial(self.narrow(x)))
        return self.widen(narrowed, self.shortcut(self.pool(x)) if self.shortcut else x)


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
        pool = visual.attnpool
        self.positions = pool.positional_embedding.to(device, dtype)
        self.query, self.project = (
            Linear(linear.weight, linear.bias, device, dtype)
            for linear in (pool.q_proj, pool.c_proj)
        )
        self.keys, self.values = (
            linear.weight.to(device, dtype).unflatten(0, (pool.num_heads, -1))
            for linear in (pool.k_proj, pool.v_proj)
        )
        self.value_bias = pool.v_proj.bias.to(device, dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self.input_layer(pixels.contiguous(memory_format=torch.channels_last)).to(self.dtype)
        for layer in self.layers:
            x = layer(x)
        x = x.flatten(2).transpose(1, 2)
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + self.positions
        # With one query, the key and value projections move from the tokens onto that query.
        # The keys' bias adds the same to every score, so it drops out.
        heads, head_width, _ = self.keys.shape
        query = self.query(x[:, 0].contiguous()).unflatten(1, (heads, -1)) * head_width**-0.5
        weights = (torch.einsum("bhd,hdc->bhc", query, self.keys) @ x.mT).softmax(-1)
        pooled = torch.einsum("bhc,hdc->bhd", weights @ x, self.values)
        return self.project(pooled.flatten(1) + self.value_bias)
