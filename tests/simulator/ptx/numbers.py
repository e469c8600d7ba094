"""PTX's number types in NumPy. Those that NumPy lacks are held as their bits."""

from functools import cache

import numpy as np

NAN_BITS = np.uint32(0x7FFFFFFF)
TF32_BITS = 0xFFFFE000


@cache
def dtype_of(ptx_type):
    if ptx_type == "pred":
        return np.dtype(bool)
    ptx_type = {"f16x2": "b32", "bf16x2": "b32", "tf32": "b32", "bf16": "b16"}.get(
        ptx_type, ptx_type
    )
    kind = {"s": "i", "f": "f"}.get(ptx_type[0], "u")
    return np.dtype(f"{kind}{int(ptx_type[1:]) // 8}")


@cache
def unsigned(itemsize):
    return np.dtype(f"u{itemsize}")


@cache
def constant(text, ptx_type, threads):
    dtype = dtype_of(ptx_type)
    if ptx_type == "pred":
        return np.full(threads, int(text, 0) != 0)
    if text[:2].lower() in ("0f", "0d"):
        bits = int(text[2:], 16)
    elif "." in text:
        return np.full(threads, float(text), dtype)
    else:
        bits = int(text.rstrip("U"), 0)
    return np.full(threads, bits % 256**dtype.itemsize, unsigned(dtype.itemsize)).view(dtype)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_16_bits(values, ptx_type):
    """The bits of the nearest f16 or bf16."""
    if not ptx_type.startswith("bf16"):
        return values.astype(np.float16).view(np.uint16)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest).astype(np.uint16)


def to_float64(packed, ptx_type):
    """The f16, bf16 or tf32 numbers in an array's bytes."""
    packed = np.ascontiguousarray(packed)
    if ptx_type.startswith("f16"):
        return packed.view(np.float16).astype(np.float64)
    if ptx_type.startswith("bf16"):
        return from_bfloat16(packed.view(np.uint16)).astype(np.float64)
    return (packed.view(np.uint32) & TF32_BITS).view(np.float32).astype(np.float64)


def truncated_to_float32(values):
    nearest = values.astype(np.float32)
    return np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, np.float32(0)), nearest)


def with_canonical_nan(values):
    """A GPU's float32 arithmetic gives one NaN only, and code that ranks by bits can tell."""
    is_nan = values != values
    return np.where(is_nan, NAN_BITS, values.view(np.uint32)) if is_nan.any() else values
