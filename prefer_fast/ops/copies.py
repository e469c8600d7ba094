"""Copies of packed weights in a form that a CPU scores faster, made on first use.

A copy lives as long as the weights' values do, and stays out of their pickles and files.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from prefer_fast.ops.packing import unpacked
from prefer_fast.ops.torch_scoring import Weights
from prefer_fast.runtime.threads import on_one_core

Copy = TypeVar("Copy")

MOST_WIDENED_ELEMENTS = 1 << 22

_copies = WeakIdKeyDictionary()
_making = threading.Lock()


def copy_of(weights: Weights, channels: int, make: Callable[[Weights, int], Copy]) -> Copy:
    """`make(weights, channels)`, which is called again once the weights have been written to."""
    values = weights[0]
    state = [make, channels, *map(_state, weights[:3])]
    known, copy = _copies.get(values, (None, None))
    if known != state:
        with _making:  # threads that arrive together wait for one copy
            known, copy = _copies.get(values, (None, None))
            if known != state:
                copy = make(weights, channels)
                _copies[values] = state, copy
    return copy


def _state(part: Tensor | None) -> object:
    return None if part is None else (part.data_ptr(), part.is_inference() or part._version)


def forget_copy(values: Tensor) -> None:
    """For after a write that torch may not have counted, as it does not for inference tensors."""
    _copies.pop(values, None)


def float_values(weights: Weights, channels: int) -> Tensor:
    """float32 [C, F], without the scales or the mask."""
    values, indices, _, _ = weights
    return (values if indices is None else unpacked(values, indices, channels)).float()


def widened(weights: Weights, channels: int) -> Weights:
    """As dense float32. With few classes, widening them at each call would be most of the work."""
    return copy_of(weights, channels, _widen), None, *weights[2:]


def _widen(weights: Weights, channels: int) -> Tensor:
    return on_one_core(float_values, weights, channels)
