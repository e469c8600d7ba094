"""Vectors for Numba, whose plain loops never reach the dot-product instructions.

A vector has LANES numbers, which LLVM spreads over several registers. Only `dot_bytes` names an
instruction set. Offsets are flat, into contiguous arrays, and are not checked.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from prefer_kernels.cpu.compiling import FEATURES, inlined

# The 32-bit lanes of one register, and of a vector. Six vectors of sums fill most of the registers.
WIDTH, LANES = (16, 64) if "avx512bw" in FEATURES else (8, 16)
_HAS_VNNI = ("avx512vnni" if WIDTH == 16 else "avxvnni") in FEATURES
# Without VNNI, two products are first added in 16 bits, and 2 * 255 * 63 is the most that fits.
LARGEST_SIGNED = 127 if _HAS_VNNI else 63
CACHE_LINE = 64
# A tile of the sparse product. One channel of its images fills a cache line.
SPARSE_CLASSES, SPARSE_IMAGES = 4, 16

F32, I8, I16, I32, I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value


class Vector(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"{dtype}x{LANES}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


FLOATS, INTS = Vector(types.float32), Vector(types.int32)


def operation(result: types.Type, *parameters: types.Type | None) -> Callable[..., Any]:
    """Make `emit(builder, *values)` callable from kernels.

    A parameter of None is an array, which arrives as the pointer to its first element. A number
    that is given for a vector is copied into every lane.
    """

    def define(emit: Callable[..., Value | None]) -> Any:
        def generate(context: Any, builder: Builder, signature: Any, packed: Any) -> Value:
            values = []
            given = zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
            for wanted, (kind, value) in zip(parameters, given, strict=True):
                if wanted is None:
                    value = context.make_array(kind)(context, builder, value).data
                elif isinstance(wanted, Vector) and not isinstance(kind, Vector):
                    value = spread(builder, context.cast(builder, value, kind, wanted.dtype))
                else:
                    value = context.cast(builder, value, kind, wanted)
                values.append(value)
            return emit(builder, *values) or context.get_dummy_value()

        def typed(_: object, *kinds: types.Type) -> Any:
            return result(types.StarArgTuple.from_types(kinds)), generate

        typed.__name__ = emit.__name__
        return intrinsic(typed)

    return define


def call(builder: Builder, name: str, result: ir.Type, *values: Value, **options: Any) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, values, **options)


def _shuffle(builder: Builder, first: Value, second: Value, picks: Iterable[int]) -> Value:
    picks = list(picks)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(picks))


def spread(builder: Builder, number: Value, lanes: int = LANES) -> Value:
    one = builder.insert_element(ir.VectorType(number.type, 1)(None), number, I32(0))
    return _shuffle(builder, one, one, [0] * lanes)


def read(builder: Builder, data: Value, offset: Value, kind: ir.Type) -> Value:
    pointer = builder.bitcast(builder.gep(data, [offset]), kind.as_pointer())
    return builder.load(pointer, align=1, typ=kind)


def write(builder: Builder, data: Value, offset: Value, value: Value) -> None:
    pointer = builder.bitcast(builder.gep(data, [offset]), value.type.as_pointer())
    builder.store(value, pointer, align=1)


def fetch(builder: Builder, address: Value) -> None:
    """Start to read a cache line into the L2 cache. No address can fault."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def multiply_add(builder: Builder, sums: Value, first: Value, second: Value) -> Value:
    return call(builder, f"llvm.fma.v{sums.type.count}f32", sums.type, first, second, sums)


def dot_bytes(builder: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each int32 lane the dot product of the four bytes that the others hold there."""
    bits, parts = 32 * WIDTH, []
    octets, shorts = ir.VectorType(I8, 4 * WIDTH), ir.VectorType(I16, 2 * WIDTH)
    for first in range(0, LANES, WIDTH):
        lanes = range(first, first + WIDTH)
        own, *factors = (_shuffle(builder, v, v, lanes) for v in (sums, unsigned, signed))
        factors = [builder.bitcast(factor, octets) for factor in factors]
        if _HAS_VNNI:
            parts.append(call(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", own.type, own, *factors))
            continue
        by_bytes, by_shorts = {
            256: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
            512: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
        }[bits]
        pairs = call(builder, by_bytes, shorts, *factors)
        parts.append(builder.add(own, call(builder, by_shorts, own.type, pairs, shorts(1))))
    while parts[1:]:
        halves = zip(parts[::2], parts[1::2], strict=True)
        parts = [_shuffle(builder, low, high, range(2 * low.type.count)) for low, high in halves]
    return parts[0]


_FLOATS, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_INDEX = types.int64

load = operation(FLOATS, None, _INDEX)(lambda b, data, at: read(b, data, at, _FLOATS))
load_ints = operation(INTS, None, _INDEX)(lambda b, data, at: read(b, data, at, _INTS))
store = operation(types.void, None, _INDEX, FLOATS)(write)
store_ints = operation(types.void, None, _INDEX, INTS)(write)
prefetch = operation(types.void, _INDEX)(fetch)
floats = operation(FLOATS, FLOATS)(lambda b, x: x)
to_floats = operation(FLOATS, INTS)(lambda b, x: b.sitofp(x, _FLOATS))
add_ints = operation(INTS, INTS, INTS)(lambda b, x, y: b.add(x, y))
add_dots = operation(INTS, INTS, INTS, INTS)(dot_bytes)
absolute = operation(FLOATS, FLOATS)(lambda b, x: call(b, f"llvm.fabs.v{LANES}f32", _FLOATS, x))
root = operation(FLOATS, FLOATS)(lambda b, x: call(b, f"llvm.sqrt.v{LANES}f32", _FLOATS, x))
nearest = operation(FLOATS, FLOATS)(lambda b, x: call(b, f"llvm.rint.v{LANES}f32", _FLOATS, x))


at_most = operation(INTS, INTS, INTS)(lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y))
# Numba tests every signed index for being negative.
as_index = operation(types.uint64, _INDEX)(lambda b, x: x)
lowest_set_bit = operation(_INDEX, _INDEX)(lambda b, x: b.cttz(x, ir.IntType(1)(0)))


def _arithmetic(symbol: Callable[..., Any], instruction: str) -> None:
    apply = operation(FLOATS, FLOATS, FLOATS)(
        lambda b, x, y: getattr(b, instruction)(x, y, flags=("contract",))
    )
    overload(symbol)(lambda x, y: (lambda x, y: apply(x, y)) if x == FLOATS else None)


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")


@operation(FLOATS, FLOATS, FLOATS)
def maximum(builder: Builder, x: Value, y: Value) -> Value:
    """Gives `x` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", y, x), y, x)


@operation(FLOATS, FLOATS, types.int32)
def first_lanes(builder: Builder, x: Value, count: Value) -> Value:
    """The lanes from `count` become minus infinity."""
    is_kept = builder.icmp_signed("<", _INTS(list(range(LANES))), spread(builder, count))
    return builder.select(is_kept, x, _FLOATS(-np.inf))


@operation(types.float32, FLOATS)
def total(builder: Builder, x: Value) -> Value:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return call(builder, name, F32, F32(0), x, fastmath=("reassoc",))


@operation(types.float32, FLOATS)
def largest(builder: Builder, x: Value) -> Value:
    """Of lanes that are not NaN."""
    numbers = builder.select(builder.fcmp_ordered(">", x, _FLOATS(-np.inf)), x, _FLOATS(-np.inf))
    return call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, numbers, fastmath=("nnan",))


@operation(_INDEX, FLOATS, FLOATS)
def lanes_above(builder: Builder, x: Value, floor: Value) -> Value:
    """A bit for each lane in which `x` is above `floor`, or either is NaN."""
    bits = builder.bitcast(builder.fcmp_unordered(">", x, floor), ir.IntType(LANES))
    return builder.zext(bits, I64)


@operation(INTS, INTS, FLOATS, _INDEX)
def with_byte(builder: Builder, quads: Value, levels: Value, place: Value) -> Value:
    """Put whole `levels`, from -127 to 127, into the empty byte `place` of each lane, plus 128."""
    octets = builder.and_(_whole(builder, builder.fadd(levels, _FLOATS(128))), _INTS(255))
    shift = spread(builder, builder.trunc(builder.mul(place, I64(8)), I32))
    return builder.or_(quads, builder.shl(octets, shift))


# Adding this rounds a small float32 to a whole number, which is then in the sum's lowest bits.
_ROUNDER = 1.5 * 2**23


def _whole(builder: Builder, x: Value) -> Value:
    """Unlike a conversion, this is defined for NaN."""
    return builder.bitcast(builder.fadd(x, _FLOATS(_ROUNDER)), _INTS)


@operation(FLOATS, FLOATS)
def _two_to_the(builder: Builder, whole: Value) -> Value:
    exponents = builder.add(_whole(builder, whole), _INTS(127))
    return builder.bitcast(builder.shl(exponents, _INTS(23)), _FLOATS)


@inlined
def exp2(x: Any) -> Any:
    """2 ** x to a part in five million, for x up to 127. Denormals are slow, so x stops at -120."""
    x = maximum(x, -120)
    whole = nearest(x)
    rest = x - whole
    series = ((rest * 0.0013264727 + 0.009671513) * rest + 0.055507336) * rest + 0.24022242
    return ((series * rest + 0.693147) * rest + 1) * _two_to_the(whole)


@operation(types.void, None, _INDEX, _INDEX, None, _INDEX)
def transpose(
    builder: Builder, source: Value, start: Value, stride: Value, target: Value, to: Value
) -> None:
    """Copy a square of WIDTH 32-bit numbers a side. The target's rows are LANES apart."""
    register, lanes = ir.VectorType(I32, WIDTH), range(WIDTH)
    starts = (builder.add(start, builder.mul(stride, I64(row))) for row in lanes)
    rows = [read(builder, source, at, register) for at in starts]
    # In every square of side 2, then 4 and so on, the two quarters off the diagonal change places.
    for half in (1 << step for step in range(WIDTH.bit_length() - 1)):
        upper = [WIDTH + lane - half if lane & half else lane for lane in lanes]
        lower = [pick + half for pick in upper]
        rows = [
            _shuffle(builder, rows[row & ~half], rows[row | half], lower if row & half else upper)
            for row in lanes
        ]
    for place, row in enumerate(rows):
        write(builder, target, builder.add(to, I64(place * LANES)), row)


def tile_product(element: ir.Type, step: Callable[..., Value], height: int) -> Any:
    """The innermost loop of every product: `height` rows by LANES columns, summed in registers.

    Its arguments are the rows' array, the first row's offset and the rows' stride; a panel
    [depth, LANES] and its depth; the results' array and offset; and an address from which each step
    prefetches one more cache line.
    """
    vector = ir.VectorType(element, LANES)

    @operation(types.void, None, _INDEX, _INDEX, None, _INDEX, None, _INDEX, _INDEX)
    def product(builder: Builder, *values: Value) -> None:
        rows, start, stride, panel, depth, results, to, ahead = values
        starts = [builder.add(start, builder.mul(stride, I64(row))) for row in range(height)]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in starts]
        with cgutils.for_range(builder, depth) as loop:
            columns = read(builder, panel, builder.mul(loop.index, I64(LANES)), vector)
            fetch(builder, builder.add(ahead, builder.mul(loop.index, I64(CACHE_LINE))))
            for at, own in zip(starts, sums, strict=True):
                factor = spread(builder, read(builder, rows, builder.add(at, loop.index), element))
                builder.store(step(builder, builder.load(own), columns, factor), own)
        for row, own in enumerate(sums):
            write(builder, results, builder.add(to, I64(row * LANES)), builder.load(own))

    return product


@operation(types.void, None, None, _INDEX, _INDEX, None, None, _INDEX)
def sparse_product(builder: Builder, *values: Value) -> None:
    """SPARSE_CLASSES classes by SPARSE_IMAGES images, summed in registers.

    Its arguments are channels and weights [depth, LANES], their depth, and the first class's lane;
    images [F, SPARSE_IMAGES]; and the results' array [classes, SPARSE_IMAGES] and offset.
    """
    channels, weights, depth, lane, images, results, to = values
    vector = ir.VectorType(F32, SPARSE_IMAGES)
    sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(SPARSE_CLASSES)]
    with cgutils.for_range(builder, depth) as loop:
        first = builder.add(builder.mul(loop.index, I64(LANES)), lane)
        for place, own in enumerate(sums):
            at = builder.add(first, I64(place))
            channel = builder.zext(read(builder, channels, at, I32), I64)
            column = read(builder, images, builder.mul(channel, I64(SPARSE_IMAGES)), vector)
            factor = spread(builder, read(builder, weights, at, F32), SPARSE_IMAGES)
            builder.store(multiply_add(builder, builder.load(own), column, factor), own)
    for place, own in enumerate(sums):
        write(builder, results, builder.add(to, I64(place * SPARSE_IMAGES)), builder.load(own))


def aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """A new array that starts on a cache line. A vector across two lines takes two loads."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)
