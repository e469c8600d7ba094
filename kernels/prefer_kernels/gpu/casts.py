"""Conversions between number types, which mean the same in the interpreter as on a GPU."""

import triton
import triton.language as tl

from prefer_kernels.gpu.launch import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The nearest DTYPE to each float."""
    if x.dtype != DTYPE:
        x = x.to(tl.float32)
        if _INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's own cast truncates
            bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)
            x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
        else:
            x = x.to(DTYPE)
    return x


@triton.jit
def int8_as_float16(x: tl.tensor) -> tl.tensor:
    """Exact, and spares the slow conversion unit: 0x6400 + n is the float16 for 1024 + n."""
    biased = x.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
    return biased.to(tl.float16, bitcast=True) - 1152.0


@triton.jit
def dot_operand(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # its bfloat16 product multiplies the raw bits
        x = x.to(tl.float32)
    return x


@triton.jit
def at_run_time(BOUND: tl.constexpr) -> tl.tensor:
    """A loop bound that LLVM cannot unroll by: it would hoist every address, and spill them."""
    # Grids have one dimension. Triton 3.6's interpreter can only loop up to a constant.
    return BOUND if _INTERPRETED else BOUND * tl.num_programs(2)
