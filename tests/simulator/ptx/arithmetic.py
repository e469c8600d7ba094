"""Instructions that work on registers alone. Each handler takes the block and the instruction."""

import numpy as np

from tests.simulator.ptx import numbers
from tests.simulator.ptx.memory import Fault
from tests.simulator.ptx.numbers import dtype_of, unsigned

FORMULAS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.fmax,
    "min": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": np.bitwise_count,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}


def calculate(block, instruction):
    _, opcode, modifiers, (target, *sources), _ = instruction
    ptx_type, formula = instruction.type, FORMULAS[opcode]
    if "wide" in modifiers or "hi" in modifiers:
        return block.set(target, _double_width_product(block, instruction))
    values = block.get_all(sources, ptx_type)
    if ptx_type in ("f16x2", "bf16x2", "bf16"):
        exact = formula(*(numbers.to_float64(value, ptx_type) for value in values))
        return block.set(target, numbers.to_16_bits(exact, ptx_type).view(dtype_of(ptx_type)))
    if "NaN" in modifiers:
        formula = {"max": np.maximum, "min": np.minimum}[opcode]
    # div.full multiplies by the reciprocal, so x / x need not be one.
    result = values[0] * (1 / values[1]) if "full" in modifiers else formula(*values)
    if ptx_type == "f32":
        if "ftz" in modifiers:
            result = np.where(np.abs(result) < np.finfo(np.float32).tiny, result * 0, result)
        result = numbers.with_canonical_nan(result)
    block.set(target, result)


def _double_width_product(block, instruction):
    ptx_type, bits = instruction.type, int(instruction.type[1:])
    left, right = block.get_all(instruction.operands[1:3], ptx_type)
    wide = object if bits == 64 else dtype_of(f"{ptx_type[0]}{2 * bits}")
    result = left.astype(wide) * right.astype(wide)
    if "hi" in instruction.modifiers:
        result = (result >> bits).astype(left.dtype)
    if instruction.opcode == "mad":
        result = result + block.get(instruction.operands[3], f"{ptx_type[0]}{8 * result.itemsize}")
    return result


def move(block, instruction):
    """A list of registers on either side is the parts of the other side, lowest first."""
    (target, source), ptx_type = instruction.operands, instruction.type
    dtype = dtype_of(ptx_type)
    if isinstance(source, list):
        parts = block.get_all(source, f"b{8 * dtype.itemsize // len(source)}")
        block.set(target, np.stack(parts, 1).view(dtype).ravel())
    elif isinstance(target, list):
        parts = block.get(source, ptx_type).view(unsigned(dtype.itemsize // len(target)))
        for place, name in enumerate(target):
            block.set(name, parts[place :: len(target)].copy())
    else:
        block.set(target, block.get(source, ptx_type))


def select(block, instruction):
    target, *choices, condition = instruction.operands
    values = block.get_all(choices, instruction.type)
    block.set(target, np.where(block.get(condition, "pred"), *values))


def compare(block, instruction):
    (target, *sources), (test, *_, ptx_type) = instruction.operands, instruction.modifiers
    left, right = block.get_all(sources, ptx_type)
    if ptx_type == "bf16":
        left, right = numbers.from_bfloat16(left), numbers.from_bfloat16(right)
    if left.dtype.kind != "f":
        return block.set(target, COMPARISONS[UNSIGNED_COMPARISONS.get(test, test)](left, right))
    unordered = np.isnan(left) | np.isnan(right)
    if test in ("nan", "num"):
        return block.set(target, unordered == (test == "nan"))
    block.set(target, np.where(unordered, test.endswith("u"), COMPARISONS[test[:2]](left, right)))


def shift(block, instruction):
    target, source, amount = instruction.operands
    values = block.get(source, instruction.type)
    amount = np.minimum(block.get(amount, "u32"), 64).astype(values.dtype)
    block.set(target, values << amount if instruction.opcode == "shl" else values >> amount)


def funnel_shift(block, instruction):
    target, *sources = instruction.operands
    low, high, amount = (value.astype(np.uint64) for value in block.get_all(sources, "u32"))
    amount = amount & 31 if "wrap" in instruction.modifiers else np.minimum(amount, 32)
    pair = high << 32 | low
    shifted = pair << amount >> 32 if "l" in instruction.modifiers else pair >> amount
    block.set(target, shifted.astype(np.uint32))


def extract_bits(block, instruction):
    target, source, *field = instruction.operands
    values = block.get(source, instruction.type)
    start, length = (value.astype(values.dtype) for value in block.get_all(field, "u32"))
    width = 8 * values.itemsize
    block.set(target, values << (width - start - length) >> (width - length))


def insert_bits(block, instruction):
    target, *sources = instruction.operands
    field, base, start, length = block.get_all(sources, "u32")
    mask = ((np.uint32(1) << length) - 1) << start
    block.set(target, base & ~mask | field << start & mask)


def permute_bytes(block, instruction):
    if instruction.modifiers != ["b32"]:
        raise Fault("only the default mode of prmt is known")
    target, *sources = instruction.operands
    *words, selector = block.get_all(sources, "b32")
    nibbles = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    picked = np.take_along_axis(np.stack(words, 1).view(np.uint8), (nibbles & 7).astype(int), 1)
    picked = np.where(nibbles & 8, (picked >> 7) * 255, picked)  # the top bit asks for the sign
    block.set(target, picked.astype(np.uint8).view(np.uint32).ravel())


def convert(block, instruction):
    (target, *sources), (*options, to, source_type) = instruction.operands, instruction.modifiers
    if "sat" in options:
        raise Fault("cvt.sat is not known")
    values = block.get_all(sources, source_type)
    if source_type == "bf16":
        values = list(map(numbers.from_bfloat16, values))
    result = values[0]
    for rounding in ROUNDINGS.keys() & options:
        result = ROUNDINGS[rounding](result)
    if to == "tf32":
        nearest = np.where(np.isnan(result), numbers.NAN_BITS, result.view(np.uint32) + 0x1000)
        result = nearest & numbers.TF32_BITS
    elif to in ("f16x2", "bf16x2"):
        high, low = (numbers.to_16_bits(value, to) for value in values)
        result = high.astype(np.uint32) << 16 | low
    elif to == "bf16":
        result = numbers.to_16_bits(result, to)
    elif result.dtype.kind == "f" and to[0] != "f":
        limits = np.iinfo(dtype_of(to))
        result = np.nan_to_num(result.astype(np.float64)).clip(limits.min, limits.max)
    block.set(target, result.astype(dtype_of(to)))


def shuffle(block, instruction):
    target, source, lane, clamp, _ = instruction.operands
    if int(clamp, 0) not in (0, 31):
        raise Fault("only shuffles across a whole warp are known")
    own, lane = block.lane, block.get(lane, "b32").astype(np.int64) & 31
    lanes = {"bfly": own ^ lane, "idx": lane, "up": np.where(own >= lane, own - lane, own)}
    block.set(target, block.get(source, "b32")[block.warp * 32 + lanes[instruction.modifiers[1]]])


def reduce_warp(block, instruction):
    target, source, members = instruction.operands
    if (block.get(members, "b32") != 0xFFFFFFFF).any():
        raise Fault("only reductions across a whole warp are known")
    values = block.get(source, instruction.type).reshape(-1, 32)
    reduced = FORMULAS[instruction.modifiers[1]].reduce(values, 1, dtype=values.dtype)
    block.set(target, reduced.repeat(32))


HANDLERS = dict.fromkeys(FORMULAS, calculate) | {
    "mov": move,
    "selp": select,
    "setp": compare,
    "shl": shift,
    "shr": shift,
    "shf": funnel_shift,
    "bfe": extract_bits,
    "bfi": insert_bits,
    "prmt": permute_bytes,
    "cvt": convert,
    "shfl": shuffle,
    "redux": reduce_warp,
}
