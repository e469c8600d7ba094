"""Weights stored once in the form that is cheapest to keep and to multiply."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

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
    as_tensor,
    check_device,
    check_extent,
)
from prefer_kernels.weights import ScreenCache, Weights

Layout = Literal["auto", "dense", "sparse"]

STORED_TYPES = (*FLOATS, torch.int8)

# `auto` is sparse where no class keeps more than this share. docs/performance.md says why.
SPARSE_SHARE = 1 / 8


class PackedWeights:
    """A [C, F] matrix with its mask folded in. Make one with `pack_weights` or `from_tensors`.

    Dense: `values` is [C, F]. Sparse: `values` and int16 `indices` are [S, C], so that slot s
    of class c weighs channel `indices[s, c]`; spare slots hold zeros. int8 values come with
    float32 `scales` [C].

    On a CPU, top-k keeps an int8 screen of dense floats, but only while nobody else can reach their
    memory. So every write is followed, however it is made.
    """

    def __init__(self, stored: Weights, channels: int, owned: bool) -> None:
        """`owned` says that nobody else holds this memory. Nothing may write through `stored`."""
        _check_shapes(stored, channels)
        self.stored, self.shape = stored, (stored.classes, channels)
        self._cache = ScreenCache(keeps=owned)
        self._loans: set[int] = set()

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.values.dtype

    @property
    def device(self) -> torch.device:
        return self.stored.values.device

    @property
    def layout(self) -> Literal["dense", "sparse"]:
        return "dense" if self.stored.indices is None else "sparse"

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.stored if part is not None)

    def __repr__(self) -> str:
        return f"PackedWeights({list(self.shape)}, {self.layout}, {self.dtype}, {self.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies, since `copy.copy` and torch's multiprocessing would share the memory."""
        return PackedWeights, (self.stored.map(Tensor.clone), self.shape[1], True)

    @property
    def values(self) -> Tensor:
        values = self.stored.values
        if not (self._cache.keeps and values.is_cpu and values.numel()):
            return values.detach()
        # torch counts only some writes. But every alias of the result keeps this array alive.
        loan = values.view(torch.uint8).numpy()
        self._loans.add(id(loan))
        weakref.finalize(loan, self._loans.discard, id(loan))
        self._cache = ScreenCache(keeps=True)
        return torch.from_numpy(loan).view(values.dtype)

    @property
    def indices(self) -> Tensor | None:
        return None if self.stored.indices is None else self.stored.indices.detach()

    @property
    def scales(self) -> Tensor | None:
        return None if self.stored.scales is None else self.stored.scales.detach()

    def screen_cache(self) -> ScreenCache:
        cache = self._cache  # read first, so that a loan made meanwhile discards it
        return ScreenCache(keeps=False) if self._loans else cache

    def tensors(self) -> dict[str, Tensor]:
        """Contiguous tensors from which `from_tensors` makes the same weights again."""
        return named_parts(Weights(self.values, self.indices, self.scales))

    def to(self, device: torch.device | str) -> "PackedWeights":
        moved = self.stored.map(lambda part: part.to(device))
        is_same = moved.values.device == self.device
        return self if is_same else PackedWeights(moved, self.shape[1], owned=True)

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], channels: int, *, owned: bool = False
    ) -> "PackedWeights":
        """Wrap what `tensors()` gave, without a copy. Refuses what a kernel could not read.

        `owned=True` promises that nothing else will write to them, so a CPU may keep a screen.
        """
        if "values" not in tensors or set(tensors) - {"values", "indices", "scales"}:
            raise PreferError(
                f"packed weights hold values, and perhaps indices and scales; got {sorted(tensors)}"
            )
        parts = {name: as_tensor(name, tensor).detach() for name, tensor in tensors.items()}
        packed = cls(Weights(**parts).contiguous(), channels, owned)
        check_extent("packed weights", *packed.shape)
        if "indices" in parts:
            lowest, highest = parts["indices"].aminmax()
            if lowest < 0 or highest >= channels:
                raise PreferError(f"packed indices must lie between 0 and {channels - 1}")
        return packed

    def dense(self) -> Tensor:
        """The weights as a new float32 [C, F]."""
        matrix, scales = self.dense_values(torch.float32), self.stored.scales
        return matrix if scales is None else matrix.mul_(scales[:, None])

    def dense_values(self, dtype: torch.dtype) -> Tensor:
        """The values as a new [C, F], without their scales."""
        matrix = self.stored.values.new_empty(self.shape, dtype=dtype)
        for rows in row_chunks(*self.shape, self.device):
            matrix[rows] = dense_values(self.stored.take(rows), self.shape[1])
        return matrix

    def rows(self, index: Tensor | slice) -> "PackedWeights":
        """A copy of some of the classes, with the very same values."""
        if isinstance(index, slice):
            index = torch.arange(self.shape[0], device=self.device)[index]
        return PackedWeights(self.stored.take(index).contiguous(), self.shape[1], owned=True)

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
                for rows in row_chunks(*part.shape, part.device):
                    yield dense_values(part.stored.take(rows), shape[1])

        slots = _slots_for(first.layout if same else "auto", pieces(), shape[1])
        scales = [part.stored.scales for part in parts if part.stored.scales is not None]
        values, indices = _assemble(pieces(), shape, slots, first.dtype, first.device)
        stored = Weights(values, indices, torch.cat(scales) if scales else None)
        return cls(stored, shape[1], owned=True)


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
    values, indices = _assemble(pieces(), shape, slots, stored, matrix.device)
    return PackedWeights(Weights(values, indices, scales), shape[1], owned=True)


def int8_steps(rows: Tensor) -> Tensor:
    """For float32 [N, F], the least steps [N] with which no value is more than 127 from zero."""
    largest = torch.maximum(rows.amax(1), rows.amin(1).neg_())
    return largest.div_(127).clamp_min_(torch.finfo(torch.float32).tiny)


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """float32 [N, F] as int8 [N, F] times float32 scales [N]."""
    scales = int8_steps(rows)
    return (rows / scales[:, None]).round_().to(torch.int8), scales


def named_parts(weights: Weights) -> dict[str, Tensor]:
    return {name: part for name, part in weights._asdict().items() if part is not None}


def dense_values(weights: Weights, channels: int) -> Tensor:
    """[C, F] in the stored type, without the scales or the mask."""
    if weights.indices is None:
        return weights.values
    matrix = weights.values.new_zeros(weights.classes, channels)
    # Adding, because spare slots all point at channel 0.
    return matrix.scatter_add_(1, weights.indices.T.long(), weights.values.T)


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


def _check_shapes(weights: Weights, channels: int) -> None:
    values, indices, scales, _ = weights
    if values.ndim != 2 or values.dtype not in STORED_TYPES:
        raise PreferError(f"packed values cannot be {values.dtype} {list(values.shape)}")
    if indices is not None:
        check_device("indices", indices, "values", values.device)
        if (indices.dtype, indices.shape) != (torch.int16, values.shape):
            raise PreferError(f"packed indices must be int16 {list(values.shape)}, like the values")
        if not 1 <= len(indices) <= channels:
            raise PreferError(f"packed weights must have 1 to {channels} slots; got {len(indices)}")
    elif values.shape[1] != channels:
        raise PreferError(f"packed values have {values.shape[1]} channels, not {channels}")
    if (scales is not None) != (values.dtype == torch.int8):
        raise PreferError("packed weights have scales if, and only if, their values are int8")
    if scales is not None:
        check_device("scales", scales, "values", values.device)
        if (scales.dtype, scales.shape) != (torch.float32, (weights.classes,)):
            raise PreferError(f"packed scales must be float32 [{weights.classes}]")
