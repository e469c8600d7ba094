"""A 3×3 convolution in float32 on a CPU with a quarter of the multiplications.

This is Winograd's F(4×4, 3×3), after Lavin and Gray. Each 6×6 tile of the input and each filter is
evaluated at 36 points, where the convolution is a plain product, and then interpolated back.
"""

from functools import cached_property

import torch
import torch.nn.functional as nnf
from torch import Tensor, nn

from prefer_fast.encoders import onednn

_LEAST_CHANNELS = 128  # with fewer, the transforms cost what the product saves
_LEAST_PIXELS = 384  # with fewer, reading four times the weights does
_MOST_PIXELS = 56 * 56  # that stay in the cache
_MOST_IMAGES = 4
_OUT, _TILE = 4, 6
_POINTS = _TILE * _TILE


def _evaluation(terms: int) -> Tensor:
    """[6, terms]: a polynomial at five points and at infinity. Small points round least."""
    points = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64, device="cpu")
    powers = torch.linalg.vander(points, N=terms)
    return torch.cat([powers, torch.eye(terms, dtype=torch.float64, device="cpu")[-1:]])


def _both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


_OF_FILTER = _both_axes(_evaluation(3))
_OF_TILE = _both_axes(_evaluation(_TILE).inverse().T)
_TO_OUTPUT = _both_axes(_evaluation(_OUT).T)


class Winograd:
    """In place of a `direct` convolution with padding 1 and a ReLU, wherever it is faster."""

    def __init__(self, direct: onednn.Convolution) -> None:
        self.direct = direct

    @staticmethod
    def fits(conv: nn.Conv2d, dtype: torch.dtype) -> bool:
        plain = (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
        return plain and dtype == torch.float32 and conv.in_channels >= _LEAST_CHANNELS

    @cached_property
    def _product(self) -> onednn.Convolution:
        """A 1×1 convolution with a group for each point."""
        weight, bias = self.direct.weight, self.direct.bias
        filters = onednn.linear(_OF_FILTER, weight.reshape(-1, 9).contiguous()).view(
            -1, weight.shape[1], 1, 1
        )
        # Whatever is added at the point (1, 1) is added to every output.
        biases = weight.new_zeros(_POINTS, len(weight))
        biases[_TILE + 1] = 0 if bias is None else bias
        layer = nn.Conv2d(_POINTS, _POINTS, 1, groups=_POINTS, device="meta")
        return onednn.Convolution(filters, biases.flatten(), layer, "none")

    def __call__(self, x: Tensor) -> Tensor:
        """[B, C, H, W], channels last, to the same."""
        # Always as many images at a time, since oneDNN would want other weights for another number.
        pixels = x.shape[2] * x.shape[3]
        group = max(1, min(_MOST_IMAGES, _MOST_PIXELS // pixels))
        if len(x) < group or group * pixels < _LEAST_PIXELS:
            return self.direct(x)
        parts = [
            self._convolve(part) if len(part) == group else self.direct(part).permute(0, 2, 3, 1)
            for part in x.split(group)
        ]
        return torch.cat(parts).permute(0, 3, 1, 2)

    def _convolve(self, x: Tensor) -> Tensor:
        """[B, C, H, W] to [B, H, W, C]."""
        images, channels, height, width = x.shape
        padded = nnf.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % _OUT, 1, 1 + -height % _OUT))
        tiles = padded.unfold(1, _TILE, _OUT).unfold(2, _TILE, _OUT)
        rows, columns = tiles.shape[1:3]
        count = images * rows * columns
        points = onednn.linear(_OF_TILE, tiles.permute(4, 5, 0, 1, 2, 3).reshape(_POINTS, -1).T)
        # All tiles as one row of pixels, so that the weights are read once.
        points = points.view(_POINTS, count, channels).transpose(0, 1).reshape(1, 1, count, -1)
        points = self._product(points.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        points = points.reshape(count, _POINTS, -1).transpose(0, 1).reshape(_POINTS, -1)
        out = onednn.linear(_TO_OUTPUT, points.T, activation="relu")
        out = out.view(_OUT, _OUT, images, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
        return out.reshape(images, rows * _OUT, columns * _OUT, -1)[:, :height, :width]
