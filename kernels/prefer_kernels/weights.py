"""Class weights as every back end takes them, and the constants that all must share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# To `stable`, no weight above this share of its class's root mean square counts as noise.
NOISE_CEILING = 0.2
# The most cells of a `Groups` that one run joins.
FAN = 16


class Weights(NamedTuple):
    """Dense `values` are [C, F]. Sparse ones are [S, C], as are the channels that they weigh."""

    values: Tensor
    indices: Tensor | None = None  # int16 [S, C], for the sparse layout
    scales: Tensor | None = None  # float32 [C], for int8 values
    mask: Tensor | None = None  # bool [C, F], false for the channels that a class ignores

    @property
    def classes(self) -> int:
        return self.values.shape[0 if self.indices is None else 1]

    @property
    def image_dtype(self) -> torch.dtype:
        """What images are rounded to before a product, as tensor cores need."""
        return torch.float16 if self.values.dtype == torch.int8 else self.values.dtype

    def contiguous(self) -> "Weights":
        return self.map(Tensor.contiguous)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weights":
        values, indices, scales, mask = self
        return Weights(
            change(values),
            None if indices is None else change(indices),
            None if scales is None else change(scales),
            None if mask is None else change(mask),
        )

    def take(self, classes: slice | Tensor) -> "Weights":
        """A view of a slice of the classes, or a copy of those at int64 positions."""
        values, indices, scales, mask = self
        return Weights(
            values[classes] if indices is None else values[:, classes],
            None if indices is None else indices[:, classes],
            None if scales is None else scales[classes],
            None if mask is None else mask[classes],
        )


class ScreenCache:
    """Passing one allows a back end to estimate the softmax's sum from int8 weights.

    Where `keeps` is true nobody can write to the weights, so those may be kept in `screen`.
    """

    def __init__(self, keeps: bool) -> None:
        self.keeps = keeps
        self.screen: Any = None
