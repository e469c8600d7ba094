"""Copies of packed weights in a form that a CPU scores faster, made on first use.

A copy lives as long as the weights' values do, and stays out of their pickles and files.
"""

import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from prefer_fast.ops import onednn
from prefer_fast.ops.packing import unpacked
from prefer_fast.ops.torch_scoring import Weights
from prefer_fast.runtime.threads import on_one_core

Copy = TypeVar("Copy")

MOST_WIDENED_ELEMENTS = 3 << 21

# By the id of the values. torch's weak dictionary would add a tenth to a small call.
_copies: dict[int, tuple[object, Any]] = {}
_making = threading.Lock()


def copy_of(weights: Weights, channels: int, make: Callable[[Weights, int], Copy]) -> Copy:
    """`make(weights, channels)`, which is called again once the weights have been written to."""
    key, state = id(weights[0]), [make, channels, *map(_state, weights[:3])]
    known, copy = _copies.get(key, (None, None))
    if known != state:
        with _making:  # threads that arrive together wait for one copy
            known, copy = _copies.get(key, (None, None))
            if known != state:
                copy = make(weights, channels)
                if key not in _copies:
                    weakref.finalize(weights[0], _copies.pop, key)
                _copies[key] = state, copy
    return copy


def _state(part: Tensor | None) -> object:
    return None if part is None else (part.data_ptr(), part.is_inference() or part._version)


def forget_copy(values: Tensor) -> None:
    """For after a write that torch may not have counted, as it does not for inference tensors."""
    if id(values) in _copies:
        _copies[id(values)] = None, None


def float_values(weights: Weights, channels: int) -> Tensor:
    """float32 [C, F], without the scales or the mask."""
    values, indices, _, _ = weights
    return (values if indices is None else unpacked(values, indices, channels)).float()


class Widened:
    """The values as dense float32, without the scales, in the layouts that products want.

    With few classes, making those at each call would be most of the work.
    """

    def __init__(self, weights: Weights, channels: int) -> None:
        # Detached, or float32 values would be kept alive by their own copy.
        self.rows = on_one_core(float_values, weights, channels).detach()
        self.columns, self.classes = self.rows.T, len(self.rows)

    @cached_property
    def _packed(self) -> Tensor:
        return on_one_core(lambda: onednn.pack_linear(self.rows.contiguous()))

    def __call__(self, images: Tensor) -> Tensor:
        """float32 [B, F] -> [B, C]. Neither route is lowered by autocast."""
        batch, channels = images.shape
        repays_set_up = batch > 1 and (batch + 4) * self.classes * channels >= 1 << 20
        if repays_set_up and onednn.serves(images.device, torch.float32):
            return onednn.linear(images.contiguous(), self._packed)
        return torch.mm(images, self.columns, out=images.new_empty((batch, self.classes)))
