"""Matrix products by a warp (`mma`) and by a group of four warps (`wgmma`).

In every fragment, lane l holds part of row l // 4, and the four lanes of a row lie side by side.
"""

import numpy as np

from tests.simulator.ptx import numbers
from tests.simulator.ptx.memory import Fault

WARP_GROUP = 128
SWIZZLE_BYTES = (None, 128, 64, 32)


def _fragments(block, names, ptx_type):
    """[warps, 8, n] for each register."""
    return [
        numbers.to_float64(packed, ptx_type).reshape(block.threads // 32, 8, -1)
        for packed in block.get_all(names, "b32")
    ]


def _left_operand(block, names, ptx_type):
    """[warps, 16, K]. Registers alternate between the upper and the lower eight rows."""
    parts = _fragments(block, names, ptx_type)
    return np.concatenate([np.concatenate(parts[half::2], 2) for half in (0, 1)], 1)


def _accumulate(block, targets, addends, product, adds=True):
    """Deal `product` [warps, 16, N] out to the registers, four for every eight columns."""
    by_lane = product.reshape(-1, 2, 8, len(targets) // 4, 4, 2)
    sums = by_lane.transpose(3, 1, 5, 0, 2, 4).reshape(len(targets), block.threads)
    sums = sums + np.where(adds, np.stack(block.get_all(addends, "f32")), 0)
    results = numbers.with_canonical_nan(numbers.truncated_to_float32(sums))
    for name, values in zip(targets, results, strict=True):
        block.set(name, values)


def warp_product(block, instruction):
    (targets, left, right, addends), ptx_type = instruction.operands, instruction.modifiers[-2]
    columns = np.concatenate(_fragments(block, right, ptx_type), 2).swapaxes(1, 2)
    _accumulate(block, targets, addends, _left_operand(block, left, ptx_type) @ columns)


def _shared_operand(block, descriptors, rows, ptx_type, transposed):
    """[warp groups, rows, K], from each group's matrix descriptor."""
    size = 4 if ptx_type == "tf32" else 2
    row, depth = np.arange(rows)[:, None], np.arange(32 // size)
    matrices = []
    for descriptor in block.get(descriptors, "u64")[::WARP_GROUP].tolist():
        start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
        swizzle = SWIZZLE_BYTES[descriptor >> 62]
        if swizzle is None:
            raise Fault("only swizzled operands of wgmma are known")
        if transposed:
            panel, within = np.divmod(row * size, swizzle)
            offsets = panel * leading + within + depth // 8 * stride + depth % 8 * swizzle
        else:
            offsets = row // 8 * stride + row % 8 * swizzle + depth * size
        cells = block.shared.cells(swizzled(start + offsets, swizzle).ravel(), size)
        data = block.shared.start_product(cells)
        matrices.append(numbers.to_float64(data, ptx_type).reshape(rows, -1))
    return np.stack(matrices)


def swizzled(addresses, swizzle):
    """Each 16 bytes change place within their row of `swizzle` bytes, by their 128-byte line."""
    return addresses ^ (addresses >> 7 & swizzle // 16 - 1) << 4


def warp_group_product(block, instruction):
    step, ptx_type = instruction.modifiers[0], instruction.type
    if step == "commit_group":
        block.shared.products.commit()
    elif step == "wait_group":
        block.shared.wait_for_products(int(instruction.operands[0]))
    elif step == "mma_async":
        targets, left, right, adds, _, _, *flags = instruction.operands
        transposed = [flag == "1" for flag in flags] or [False]
        if isinstance(left, list):
            rows = _left_operand(block, left, ptx_type).reshape(block.threads // WARP_GROUP, 64, -1)
        else:
            rows = _shared_operand(block, left, 64, ptx_type, transposed[0])
        columns = _shared_operand(block, right, 2 * len(targets), ptx_type, transposed[-1])
        product = (rows @ columns.swapaxes(1, 2)).reshape(block.threads // 32, 16, -1)
        _accumulate(block, targets, targets, product, block.get(adds, "pred"))


HANDLERS = {"mma": warp_product, "wgmma": warp_group_product}
