"""Loads, stores, asynchronous copies and barriers."""

import numpy as np

from tests.simulator.ptx.memory import Fault
from tests.simulator.ptx.numbers import dtype_of


def global_addresses(block, address):
    return block.get(address.base, "s64") + address.offset


def shared_cells(block, address, size, threads):
    """The cells that these threads address, and their warps."""
    addresses = block.get(address.base, "u32") + np.uint32(address.offset % 2**32)
    return block.shared.cells(addresses[threads].astype(np.int64), size), block.warp[threads]


def _as_list(names):
    return names if isinstance(names, list) else [names]


def load(block, instruction):
    targets, address = _as_list(instruction.operands[0]), instruction.operands[1]
    space, dtype, threads = instruction.modifiers[0], dtype_of(instruction.type), block.selected
    size = dtype.itemsize * len(targets)
    data = np.zeros((block.threads, size), np.uint8)
    if space.startswith("param"):
        parameter = block.parameters[int(address.base.rpartition("_")[2])]
        data[:] = np.frombuffer(parameter, np.uint8, size, address.offset)
    elif space.startswith("shared"):
        data[threads] = block.shared.read(*shared_cells(block, address, size, threads))
    else:
        data[threads] = block.memory.read(global_addresses(block, address)[threads], size)
    for name, values in zip(targets, data.view(dtype).T, strict=True):
        block.set(name, values.copy())


def store(block, instruction):
    address, sources, threads = *instruction.operands[:2], block.selected
    values = block.get_all(_as_list(sources), instruction.type)
    data = np.stack(values, 1).view(np.uint8)[threads]
    if instruction.modifiers[0].startswith("shared"):
        block.shared.write(*shared_cells(block, address, data.shape[1], threads), data)
    else:
        block.memory.write(global_addresses(block, address)[threads], data)


def copy_async(block, instruction):
    if "commit_group" in instruction.modifiers:
        return block.shared.copies.commit()
    if "wait_group" in instruction.modifiers:
        return block.shared.wait_for_copies(int(instruction.operands[0]))
    (target, source, size, *source_size), threads = instruction.operands, block.selected
    # A source size of zero fills the target with zeros, and reads nothing.
    reads = block.get(source_size[0] if source_size else size, "u32")[threads] > 0
    data = np.zeros((len(reads), int(size, 0)), np.uint8)
    if reads.any():
        addresses = global_addresses(block, source)[threads][reads]
        data[reads] = block.memory.read(addresses, data.shape[1])
    block.shared.start_copy(*shared_cells(block, target, data.shape[1], threads), data)


def load_matrices(block, instruction):
    """8×8 matrices of 16 bits: eight lanes address each one's rows, and a lane gets one pair."""
    targets, address = instruction.operands
    rows = block.shared.read(*shared_cells(block, address, 16, block.lane < 8 * len(targets)))
    matrices = rows.view(np.uint16).reshape(-1, len(targets), 8, 8)
    if "trans" in instruction.modifiers:
        matrices = matrices.swapaxes(2, 3)
    for name, matrix in zip(targets, matrices.swapaxes(0, 1), strict=True):
        block.set(name, matrix.ravel().view(np.uint32))


def store_matrices(block, instruction):
    address, sources = instruction.operands
    pairs = block.get_all(sources, "b32")
    matrices = np.stack([pair.view(np.uint16).reshape(-1, 8, 8) for pair in pairs], 1)
    if "trans" in instruction.modifiers:
        matrices = matrices.swapaxes(2, 3)
    rows = matrices.ravel().view(np.uint8).reshape(-1, 16)
    block.shared.write(*shared_cells(block, address, 16, block.lane < 8 * len(sources)), rows)


def barrier(block, instruction):
    if "warp" in instruction.modifiers:  # lanes are always in step here
        return
    if block.executing is not None:
        raise Fault("a barrier that not every thread reaches")
    block.shared.barrier()


def no_effect(block, instruction):
    """Cache policies and fences, which matter only to what is not modelled."""


HANDLERS = {
    "ld": load,
    "st": store,
    "cp": copy_async,
    "ldmatrix": load_matrices,
    "stmatrix": store_matrices,
    "bar": barrier,
    "createpolicy": no_effect,
    "fence": no_effect,
}
