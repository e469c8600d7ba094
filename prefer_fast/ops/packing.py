"""Weights stored once in the form that is cheapest to keep and to multiply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from prefer_fast.choices import check_choice
from prefer_fast.errors import PreferError
from prefer_fast.ops.chunks import row_chunks
from prefer_fast.ops.inputs import (
    FLOATS,
    Array,
    all_finite,
    as_class_matrix,
    as_mask,
    check_device,
    check_extent,
)
from prefer_fast.ops.int8 import quantise

Layout = Literal["auto", "dense", "sparse"]

STORED_TYPES = (*FLOATS, torch.int8)

# `auto` is sparse where no class keeps more than this share. docs/performance.md says why.
SPARSE_SHARE = 1 / 8


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """A [C, F] matrix with its mask folded in. Make one with `pack_weights` or `from_tensors`.

    Dense: `values` is [C, F]. Sparse: `values` and int16 `indices` are [S, C], so that slot s
    of class c weighs channel `indices[s, c]`; spare slots hold zeros. int8 values come with
    float32 `scales` [C]. On a CPU, top-k keeps a copy in a faster form, and would not notice
    a write through NumPy or in inference mode.
    """

    values: Tensor
    indices: Tensor | None
    scales: Tensor | None
    shape: tuple[int, int]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def layout(self) -> Literal["dense", "sparse"]:
        return "dense" if self.indices is None else "sparse"

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._named().values())

    def __repr__(self) -> str:
        return f"PackedWeights({list(self.shape)}, {self.layout}, {self.dtype}, {self.device})"

    def _named(self) -> dict[str, Tensor]:
        named = {"values": self.values, "indices": self.indices, "scales": self.scales}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def tensors(self) -> dict[str, Tensor]:
        """Contiguous tensors from which `from_tensors` makes the same weights again."""
        return {name: tensor.contiguous() for name, tensor in self._named().items()}

    def to(self, device: torch.device | str) -> "PackedWeights":
        moved = {name: tensor.to(device) for name, tensor in self._named().items()}
        return PackedWeights(moved["values"], moved.get("indices"), moved.get("scales"), self.shape)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], channels: int) -> "PackedWeights":
        """Wrap what `tensors()` gave, without a copy. Refuses what a kernel could not read."""
        if "values" not in tensors or set(tensors) - {"values", "indices", "scales"}:
            raise PreferError(
                f"packed weights hold values, and perhaps indices and scales; got {sorted(tensors)}"
            )
        values, indices, scales = tensors["values"], tensors.get("indices"), tensors.get("scales")
        if values.ndim != 2 or values.dtype not in STORED_TYPES:
            raise PreferError(f"packed values cannot be {values.dtype} {list(values.shape)}")
        classes = values.shape[0 if indices is None else 1]
        check_extent("packed weights", classes, channels)
        for name, tensor in tensors.items():
            check_device(name, tensor, "values", values.device)
        if indices is not None:
            _check_indices(indices, values, channels)
        elif values.shape[1] != channels:
            raise PreferError(f"packed values have {values.shape[1]} channels, not {channels}")
        if (scales is not None) != (values.dtype == torch.int8):
            raise PreferError("packed weights have scales if, and only if, their values are int8")
        if scales is not None and (scales.dtype, scales.shape) != (torch.float32, (classes,)):
            raise PreferError(f"packed scales must be float32 [{classes}]")
        return cls(values, indices, scales, (classes, channels))

    def stored_rows(self, rows: slice) -> Tensor:
        """These classes as [n, F] in the stored type, without their scales."""
        if self.indices is None:
            return self.values[rows]
        return unpacked(self.values[:, rows], self.indices[:, rows], self.shape[1])

    def dense(self) -> Tensor:
        """The weights as a new float32 [C, F]."""
        matrix = self.values.new_empty(self.shape, dtype=torch.float32)
        for rows in row_chunks(*self.shape, self.device):
            matrix[rows] = self.stored_rows(rows)
        return matrix if self.scales is None else matrix.mul_(self.scales[:, None])

    def rows(self, index: Tensor | slice) -> "PackedWeights":
        """Some of the classes, with the very same values."""
        scales = None if self.scales is None else self.scales[index]
        if self.indices is None:
            values = self.values[index].contiguous()
            return PackedWeights(values, None, scales, (len(values), self.shape[1]))
        values, indices = self.values[:, index].contiguous(), self.indices[:, index].contiguous()
        return PackedWeights(values, indices, scales, (values.shape[1], self.shape[1]))

    @classmethod
    def cat(cls, parts: Sequence["PackedWeights"]) -> "PackedWeights":
        """The classes of all parts in order, with the very same values.

        Parts of one layout keep it; for a mixture it is chosen as `auto` chooses.
        """
        if len({(part.shape[1], part.dtype, part.device) for part in parts}) != 1:
            raise PreferError("cat needs one or more parts of the same width, type and device")
        first = parts[0]
        shape = (sum(part.shape[0] for part in parts), first.shape[1])
        same = all(part.layout == first.layout for part in parts)

        def pieces() -> Iterable[Tensor]:
            for part in parts:
                yield from map(part.stored_rows, row_chunks(*part.shape, part.device))

        slots = _slots_for(first.layout if same else "auto", pieces(), shape[1])
        scales = [part.scales for part in parts if part.scales is not None]
        values, indices = _assemble(pieces(), shape, slots, first.dtype, first.device)
        return cls(values, indices, torch.cat(scales) if scales else None, shape)


def pack_weights(
    weights: Array,
    mask: Array | None = None,
    *,
    dtype: torch.dtype | None = None,
    layout: Layout = "auto",
) -> PackedWeights:
    """Fold a bool `mask` into `weights` [C, F] and store them as `dtype`, by default their own."""
    check_choice("layout", layout, Layout)
    matrix = as_class_matrix("weights", weights)
    shape = (matrix.shape[0], matrix.shape[1])
    kept = None if mask is None else as_mask(mask, shape, matrix.device)
    stored = matrix.dtype if dtype is None else dtype
    if stored not in STORED_TYPES:
        raise PreferError(f"dtype must be torch.float16, bfloat16, float32 or int8; got {dtype!r}")
    scales = matrix.new_empty(shape[0], dtype=torch.float32) if stored == torch.int8 else None

    def pieces() -> Iterable[Tensor]:
        for rows in row_chunks(*shape, matrix.device):
            piece = matrix[rows] if kept is None else torch.where(kept[rows], matrix[rows], 0)
            piece = piece.to(stored if scales is None else torch.float32)
            if not all_finite(piece):
                raise PreferError(f"the weights are not finite, or too large for {stored}")
            if scales is not None:
                piece, scales[rows] = quantise(piece)
            yield piece

    slots = _slots_for(layout, pieces(), shape[1])
    return PackedWeights(*_assemble(pieces(), shape, slots, stored, matrix.device), scales, shape)


def unpacked(values: Tensor, indices: Tensor, channels: int) -> Tensor:
    """Sparse values and indices [S, n] as [n, F]."""
    matrix = values.new_zeros(values.shape[1], channels)
    # Adding, because spare slots all point at channel 0.
    return matrix.scatter_add_(1, indices.T.long(), values.T)


def _slots_for(layout: Layout, pieces: Iterable[Tensor], channels: int) -> int | None:
    """The slots that the fullest class needs, or None where the layout is to be dense."""
    if layout == "dense":
        return None
    slots = 1
    for piece in pieces:
        slots = max(slots, int(piece.count_nonzero(1).max()))
        if layout == "auto" and slots > SPARSE_SHARE * channels:
            return None
    return slots


def _assemble(
    pieces: Iterable[Tensor],
    shape: tuple[int, int],
    slots: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor | None]:
    """Values and indices from dense runs of classes."""
    if slots is None:
        values, indices = torch.empty(shape, dtype=dtype, device=device), None
    else:
        values = torch.zeros(slots, shape[0], dtype=dtype, device=device)
        indices = torch.zeros_like(values, dtype=torch.int16)
    start = 0
    for piece in pieces:
        if indices is None:
            values[start : start + len(piece)] = piece
        else:
            row, channel = piece.nonzero().T.contiguous()
            slot = torch.arange(len(row), device=device) - torch.searchsorted(row, row)
            values[slot, start + row] = piece[row, channel]
            indices[slot, start + row] = channel.short()
        start += len(piece)
    return values, indices


def _check_indices(indices: Tensor, values: Tensor, channels: int) -> None:
    if (indices.dtype, indices.shape) != (torch.int16, values.shape):
        raise PreferError(f"packed indices must be int16 {list(values.shape)}, like the values")
    if not 1 <= len(indices) <= channels:
        raise PreferError(f"packed weights must have 1 to {channels} slots; got {len(indices)}")
    lowest, highest = indices.aminmax()
    if lowest < 0 or highest >= channels:
        raise PreferError(f"packed indices must lie between 0 and {channels - 1}")
