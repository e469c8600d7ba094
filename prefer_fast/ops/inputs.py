"""Turn what callers pass into tensors, or say in one line what is wrong with it."""

from math import inf
from numbers import Real
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from prefer_fast.errors import PreferError
from prefer_fast.limits import MAX_CHANNELS

Array: TypeAlias = Tensor | np.ndarray

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def as_tensor(name: str, value: object) -> Tensor:
    """`value` as a tensor that autograd does not track, sharing its memory where possible."""
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    if not isinstance(value, np.ndarray):
        raise PreferError(f"{name} must be a tensor or a NumPy array; got {type(value).__name__}")
    if value.dtype.kind not in "biuf" or value.itemsize > 8:
        raise PreferError(f"{name} must hold numbers; got {value.dtype}")
    if not value.dtype.isnative or any(stride < 0 for stride in value.strides):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    if value.flags.writeable:
        return torch.from_numpy(value)
    # Torch warns of read-only arrays, such as a memory-mapped file, but nothing here writes.
    return torch.from_dlpack(value)


def as_floats(name: str, value: object, axes: str) -> Tensor:
    """A float tensor with one dimension for each letter of `axes`. float64 becomes float32."""
    tensor = as_tensor(name, value)
    if tensor.ndim != len(axes):
        raise PreferError(f"{name} must have shape [{', '.join(axes)}]; got {list(tensor.shape)}")
    if tensor.dtype in FLOATS:
        return tensor
    if tensor.dtype != torch.float64:
        raise PreferError(f"{name} must be float32, float16 or bfloat16; got {tensor.dtype}")
    return tensor.float()


def as_class_matrix(name: str, value: object) -> Tensor:
    """A float [C, F] with at least one class and a supported number of channels."""
    matrix = as_floats(name, value, "CF")
    check_extent(name, *matrix.shape)
    return matrix


def check_extent(name: str, classes: int, channels: int) -> None:
    if classes < 1:
        raise PreferError(f"{name} must hold at least one class")
    if not 1 <= channels <= MAX_CHANNELS:
        raise PreferError(f"{name} must have 1 to {MAX_CHANNELS} channels; got {channels}")


def as_mask(value: object, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A bool [C, F] that fits weights of this shape and device."""
    mask = as_tensor("mask", value)
    if mask.dtype != torch.bool:
        raise PreferError(f"mask must be bool; got {mask.dtype}")
    if mask.shape != shape:
        raise PreferError(f"mask has shape {list(mask.shape)} but weights have {list(shape)}")
    check_device("mask", mask, "weights", device)
    return mask


def check_device(name: str, tensor: Tensor, other: str, device: torch.device) -> None:
    if tensor.device != device:
        raise PreferError(
            f"{name} and {other} must be on one device; got {tensor.device} and {device}"
        )


def as_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise PreferError(f"{name} must be a whole number from 1; got {value!r}")
    return int(value)


def as_scale(scale: object) -> float:
    number = scale.item() if isinstance(scale, Tensor) and scale.numel() == 1 else scale
    if not isinstance(number, Real) or not 0 < float(number) < inf:
        got = number if isinstance(number, Real) else type(number).__name__
        raise PreferError(f"scale must be a positive, finite number; got {got}")
    return float(number)


def all_finite(tensor: Tensor) -> Tensor:
    """A bool scalar, found without a temporary of the tensor's size."""
    lowest, highest = tensor.aminmax()
    return lowest.isfinite() & highest.isfinite()
