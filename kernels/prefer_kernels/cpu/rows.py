"""Read and write tensors' memory by address, a row at a time, as float32.

A tensor's type is an argument and not part of a kernel, so one compiled kernel serves them all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array
from torch import Tensor

from prefer_kernels.cpu.compiling import helper, inlined, summing
from prefer_kernels.cpu.simd import (
    CACHE_LINE,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    Builder,
    Value,
    floats,
    load,
    operation,
    prefetch,
    read,
    store,
    total,
    write,
)
from prefer_kernels.weights import Weights

Result = TypeVar("Result")

FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)
KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.int8: INT8}


class Stored(NamedTuple):
    """Contiguous `Weights` by their addresses, which are 0 for the parts that they lack."""

    values: int
    indices: int
    scales: int
    mask: int
    kind: int
    classes: int
    channels: int
    slots: int  # 0 for the dense layout


def stored(weights: Weights, channels: int) -> Stored:
    """The caller must keep `weights` alive."""
    values, indices, scales, mask = weights
    height, width = values.shape
    classes, slots = (height, 0) if indices is None else (width, height)
    parts = address(values), address(indices), address(scales), address(mask)
    return Stored(*parts, KINDS[values.dtype], classes, channels, slots)


def address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    start = tensor.data_ptr()
    if not start or tensor.is_neg():  # such as a fake or distributed tensor, or a lazy view
        raise ValueError("the CPU kernels need plain tensors, which hold their own values")
    return start


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks Linux for huge pages. Small ones take longer to map than to fill."""
    memory = np.empty((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(memory).view(dtype)


float_bits = operation(types.int32, types.float32)(lambda b, x: b.bitcast(x, I32))
from_bits = operation(types.float32, types.int32)(lambda b, x: b.bitcast(x, F32))
_to_half = operation(types.uint16, types.float32)(
    lambda b, x: b.bitcast(b.fptrunc(x, ir.HalfType()), I16)
)


def _array_at(_: object, start: Any, count: Any, dtype: Any) -> Any:
    """`count` numbers at an address. Numba's `carray` cannot be used in a `helper`."""
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        array, size = context.make_array(kind)(context, builder), I64(kind.dtype.bitwidth // 8)
        data = builder.inttoptr(values[0], array.data.type)
        populate_array(array, data, [values[1]], [size], size, None)
        return array._getvalue()

    return kind(types.int64, types.int64, dtype), generate


array_at: Any = intrinsic(_array_at)


@inlined
def address_of(array: np.ndarray) -> int:
    return int(np.int64(array.ctypes.data))


@inlined
def padded(channels: int) -> int:
    """The length of a row in whole vectors, of floats or bytes. It is zero past its channels."""
    return -(-channels // 64) * 64


def scratch(rows: int, columns: int, dtype: Any) -> np.ndarray:
    """Zeros of a 32-bit type that start on a cache line. Only kernels call it."""
    raise NotImplementedError


@overload(scratch)
def _scratch(rows, columns, dtype):  # type: ignore[no-untyped-def]
    def allocate(rows, columns, dtype):  # type: ignore[no-untyped-def]
        memory = np.zeros(rows * columns + CACHE_LINE // 4, dtype)
        start = -np.int64(memory.ctypes.data) % CACHE_LINE // 4
        return memory[start : start + rows * columns].reshape(rows, columns)

    return allocate


@inlined
def item_size(kind: int) -> int:
    return 4 if kind == FLOAT32 else 1 if kind == INT8 else 2


def _loading(element: ir.Type, convert: Callable[[Builder, Value], Value], result: Any) -> Any:
    """An operation that reads up to LANES numbers at an address, and fills up with zeros."""
    vector = ir.VectorType(element, LANES)
    size = 4 if element == F32 else element.width // 8

    def emit(builder: Builder, start: Value, count: Value) -> Value:
        source = builder.inttoptr(start, I8.as_pointer())
        spare = builder.bitcast(cgutils.alloca_once(builder, vector), I8.as_pointer())
        is_short = builder.icmp_signed("<", count, I64(LANES))
        with builder.if_then(is_short, likely=False):
            write(builder, spare, I64(0), vector(None))
            cgutils.raw_memcpy(builder, spare, source, count, size)
        numbers = read(builder, builder.select(is_short, spare, source), I64(0), vector)
        return convert(builder, numbers)

    return operation(result, types.int64, types.int64)(emit)


_HALVES, _SINGLES, _WORDS = (ir.VectorType(kind, LANES) for kind in (ir.HalfType(), F32, I32))
_load_float32 = _loading(F32, lambda b, x: x, FLOATS)
_load_float16 = _loading(I16, lambda b, x: b.fpext(b.bitcast(x, _HALVES), _SINGLES), FLOATS)
_load_bfloat16 = _loading(
    I16, lambda b, x: b.bitcast(b.shl(b.zext(x, _WORDS), _WORDS(16)), _SINGLES), FLOATS
)
_load_int8 = _loading(I8, lambda b, x: b.sitofp(x, _SINGLES), FLOATS)
load_indices = _loading(I16, lambda b, x: b.zext(x, _WORDS), INTS)


@inlined
def load_as(start: int, kind: int, offset: int, count: int) -> Any:
    """A vector of up to `count` numbers, from the `offset`-th at an address, and then zeros."""
    if kind == FLOAT16:
        return _load_float16(start + 2 * offset, count)
    if kind == FLOAT32:
        return _load_float32(start + 4 * offset, count)
    if kind == INT8:
        return _load_int8(start + offset, count)
    return _load_bfloat16(start + 2 * offset, count)


def for_each_kind(function: Callable[..., Result]) -> Callable[..., Result]:
    """A `helper` with a copy of `function(start, kind, ...)` for each kind, so no loop tests it."""
    body = inlined(function)

    def choose(start, kind, *others):  # type: ignore[no-untyped-def]
        if kind == FLOAT16:
            return body(start, np.int64(FLOAT16), *others)
        if kind == FLOAT32:
            return body(start, np.int64(FLOAT32), *others)
        if kind == INT8:
            return body(start, np.int64(INT8), *others)
        return body(start, np.int64(BFLOAT16), *others)

    return helper(choose)


@for_each_kind
def widen(start: int, kind: int, offset: int, count: int, row: np.ndarray) -> None:
    """Copy `count` numbers, from the `offset`-th at an address, into a padded float32 `row`."""
    for at in range(0, count, LANES):
        store(row, at, load_as(start, kind, offset + at, count - at))


@helper
def narrow(row: np.ndarray, count: int, start: int, kind: int, offset: int) -> None:
    """The reverse of `widen`, to the nearest float of that kind."""
    start += offset * item_size(kind)
    singles, halves = array_at(start, count, np.float32), array_at(start, count, np.uint16)
    if kind == FLOAT32:
        for at in range(count):
            singles[at] = row[at]
    elif kind == FLOAT16:
        for at in range(count):
            halves[at] = _to_half(row[at])
    else:
        for at in range(count):
            bits = float_bits(row[at]) if row[at] == row[at] else 0x7FC00000
            halves[at] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@inlined
def dot(first: np.ndarray, second: np.ndarray) -> np.float32:
    """Of two padded rows."""
    sums = floats(0)
    for at in range(0, len(first), LANES):
        sums = sums + load(first, at) * load(second, at)
    return total(sums)


@summing
def wide_dot(first: np.ndarray, second: np.ndarray) -> float:
    """In float64, where no float32's square overflows or vanishes. `second` may be longer."""
    result = 0.0
    for at in range(len(first)):
        result += np.float64(first[at]) * np.float64(second[at])
    return result


@inlined
def scale_of(weights: Stored, own: int) -> np.float32:
    if weights.scales:
        return array_at(weights.scales + 4 * own, 1, np.float32)[0]
    return np.float32(1)


@inlined
def class_address(weights: Stored, own: int) -> int:
    """Where a dense class starts."""
    return weights.values + own * weights.channels * item_size(weights.kind)


@inlined
def prefetch_class(weights: Stored, own: int) -> None:
    for at in range(class_address(weights, own), class_address(weights, own + 1), CACHE_LINE):
        prefetch(at)


@helper
def widen_class(weights: Stored, own: int, row: np.ndarray) -> None:
    """Copy a dense class's values into a padded `row`, with its mask but without its scale."""
    channels = weights.channels
    widen(weights.values, weights.kind, own * channels, channels, row)
    if weights.mask:
        kept = array_at(weights.mask + own * channels, channels, np.uint8)
        for channel in range(channels):
            row[channel] = row[channel] if kept[channel] else np.float32(0)


@inlined
def class_dot(weights: Stored, own: int, image: np.ndarray) -> np.float32:
    """`dot` of an image and a dense class that has no mask, straight from where it is stored."""
    return _stored_dot(class_address(weights, own), weights.kind, weights.channels, image)


@for_each_kind
def _stored_dot(start: int, kind: int, count: int, image: np.ndarray) -> np.float32:
    evens, odds, paired = floats(0), floats(0), count - count % (2 * LANES)
    for at in range(0, paired, 2 * LANES):  # two sums, or each step would wait for the last
        evens = evens + load_as(start, kind, at, LANES) * load(image, at)
        odds = odds + load_as(start, kind, at + LANES, LANES) * load(image, at + LANES)
    for at in range(paired, count, LANES):
        evens = evens + load_as(start, kind, at, count - at) * load(image, at)
    return total(evens + odds)
