"""CLIP's ResNet with its batch norms folded away and its pooling cut to the one query it uses."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as nnf
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from prefer_fast.encoders.blocks import Linear, uses_onednn


class _Convolution:
    """A convolution, its batch norm and a ReLU as one operation, channels last."""

    def __init__(
        self, conv: Any, norm: Any, device: torch.device, dtype: torch.dtype, relu: bool = True
    ) -> None:
        weight, bias = fuse_conv_bn_weights(
            conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        self.weight = weight.detach().to(device, dtype, memory_format=torch.channels_last)
        self.bias = bias.detach().to(device, dtype)
        self.stride, self.padding, self.relu = conv.stride, conv.padding, relu
        self.onednn = uses_onednn(device, dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if self.onednn:
            geometry = self.padding, self.stride, (1, 1), 1
            return torch.ops.mkldnn._convolution_pointwise(
                x, self.weight, self.bias, *geometry, "relu" if self.relu else "none", [], ""
            )
        x = nnf.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        return x.relu_() if self.relu else x


class _Bottleneck:
    def __init__(self, block: Any, device: torch.device, dtype: torch.dtype) -> None:
        fold = partial(_Convolution, device=device, dtype=dtype)
        self.narrow, self.spatial = fold(block.conv1, block.bn1), fold(block.conv2, block.bn2)
        self.widen = fold(block.conv3, block.bn3, relu=False)
        self.pool = block.avgpool
        self.shortcut = block.downsample and fold(*block.downsample[1:], relu=False)

    def __call__(self, x: Tensor) -> Tensor:
        out = self.widen(self.pool(self.spatial(self.narrow(x))))
        out += self.shortcut(self.pool(x)) if self.shortcut else x
        return out.relu_()


class FoldedResNet:
    """Normalised pixels [B, 3, H, W] -> features [B, F]."""

    def __init__(self, visual: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        stem = (visual.conv1, visual.bn1), (visual.conv2, visual.bn2), (visual.conv3, visual.bn3)
        stages = visual.layer1, visual.layer2, visual.layer3, visual.layer4
        self.layers = [
            *(_Convolution(conv, norm, device, dtype) for conv, norm in stem),
            nn.AvgPool2d(2),
            *(_Bottleneck(block, device, dtype) for stage in stages for block in stage),
        ]
        pool = visual.attnpool
        self.heads = pool.num_heads
        self.positions = pool.positional_embedding.to(device, dtype)
        self.query, self.key, self.value, self.project = (
            Linear(linear.weight, linear.bias, device, dtype)
            for linear in (pool.q_proj, pool.k_proj, pool.v_proj, pool.c_proj)
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        x = pixels.to(self.dtype, memory_format=torch.channels_last)
        for layer in self.layers:
            x = layer(x)
        x = x.flatten(2).transpose(1, 2)
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + self.positions
        query, keys, values = (
            features.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for features in (self.query(x[:, :1].contiguous()), self.key(x), self.value(x))
        )
        return self.project(nnf.scaled_dot_product_attention(query, keys, values).flatten(1))
