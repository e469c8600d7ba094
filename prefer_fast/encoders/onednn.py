"""When to call oneDNN directly, and the private operators that do it, as torch.compile does.

It fuses activations into products. In float32 on AMD it is also twice as fast as MKL, to which
`torch.mm` goes and which leaves AVX-512 idle there.
"""

import math
from functools import cache
from typing import Literal

import torch
from torch import Tensor

Activation = Literal["none", "relu", "swish", "gelu"]

_OPERATORS = (
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_is_mkldnn_bf16_supported",
    "_linear_pointwise",
    "_reorder_convolution_weight",
    "_reorder_linear_weight",
)
INT8_ZERO = 128  # the uint8 that stands for zero
_USUAL_ROWS = 2048  # oneDNN lays packed weights out for a batch of about this size


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and _is_fast(dtype) and bool(torch.backends.mkldnn.enabled)


@cache
def _is_fast(dtype: torch.dtype) -> bool:
    instructions = torch.backends.cpu.get_cpu_capability()
    if instructions not in ("AVX2", "AVX512"):
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS):
        return False
    if dtype == torch.int8:
        return instructions == "AVX512" and torch.cpu._is_vnni_supported() and _sums_int8_exactly()
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def _sums_int8_exactly() -> bool:
    """Where oneDNN is kept from VNNI, as by ONEDNN_MAX_CPU_ISA, its 16-bit sums overflow."""
    largest = torch.full((16, 64), 127, dtype=torch.int8, device="cpu")
    sums = Int8Weights(largest, largest[:, 0].float())(unsigned(largest)) / 127
    return bool((sums / (64 * 127 * 127) - 1).abs().max() < 1e-5)


def pack_linear(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
) -> Tensor:
    """[N, in] -> [N, out], by a `weight` [out, in] that is packed or contiguous."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *_after(activation))


def _after(activation: Activation) -> tuple[str, list[float], str]:
    return activation, [], "none" if activation == "gelu" else ""  # the exact GELU, not tanh's


def unsigned(levels: Tensor) -> Tensor:
    """int8 as the uint8 that VNNI multiplies."""
    return levels.view(torch.uint8).bitwise_xor(INT8_ZERO)


class Int8Weights:
    """int8 weights [out, in] with float32 scales [out], packed once."""

    def __init__(self, levels: Tensor, scales: Tensor) -> None:
        self.packed, self.scales = torch.ops.onednn.qlinear_prepack(levels, None), scales
        self.zero = scales.new_zeros(1, dtype=torch.int32)

    def __call__(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """`unsigned` levels [N, in] -> [N, out]."""
        weights, output = (self.packed, self.scales, self.zero, bias), (1.0, 0, dtype)
        product = torch.ops.onednn.qlinear_pointwise.default
        return product(x, 1.0, INT8_ZERO, *weights, *output, *_after(activation))


class Convolution:
    """A channels-last convolution, its bias and its activation as one operation."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, layer: torch.nn.Conv2d, activation: Activation
    ) -> None:
        self.weight, self.bias, self.activation = weight, bias, activation
        self.geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self.packed: dict[tuple[torch.Size, int], Tensor] = {}

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A `residual` is added before the activation, and overwritten with the result."""
        operators = torch.ops.mkldnn
        # oneDNN lays the weights out by these, and would copy them at each call for any others.
        work = x.shape[1:], math.ceil(torch.get_num_threads() / len(x))
        if work not in self.packed:
            pack = operators._reorder_convolution_weight
            self.packed[work] = pack(self.weight, *self.geometry, x.shape)
        weight, after = self.packed[work], _after(self.activation)
        if residual is None:
            convolve = operators._convolution_pointwise.default
            return convolve(x, weight, self.bias, *self.geometry, *after)
        bias = None if self.bias is None else self.bias.to(x.dtype)  # this one takes no wider bias
        add_into = operators._convolution_pointwise_.binary
        return add_into(residual, x, weight, bias, *self.geometry, "add", 1.0, *after)
