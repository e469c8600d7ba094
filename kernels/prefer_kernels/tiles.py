"""Tile sizes for each card and problem.

They were chosen from the compiler's output (registers, spills, shared memory) and from byte
counts, not from timings. `python -m benchmarks.throughput --tune` times their rivals on a card.
Only Hopper's tiles use more than the 99 KiB of shared memory that every supported card has.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefer_kernels.launch import Launch
from prefer_kernels.products import Weights


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


class Problem(NamedTuple):
    batch: int
    classes: int
    channels: int
    slots: int  # 0 for the dense layout
    weight_type: torch.dtype
    masked: bool
    device: torch.device

    @property
    def class_bytes(self) -> int:
        size = self.weight_type.itemsize
        return self.slots * (size + 2) if self.slots else self.channels * size


def describe(images: Tensor, weights: Weights) -> tuple[object, ...]:
    """The fields of a `Problem`, as a plain tuple because that is quicker to make."""
    values, indices, _, mask = weights
    batch, channels = images.shape
    height, width = values.shape
    classes, slots = (height, 0) if indices is None else (width, height)
    return batch, classes, channels, slots, values.dtype, mask is not None, images.device


class Tile(NamedTuple):
    rows: int  # images
    columns: int  # classes
    depth: int  # channels, or slots, in one step
    warps: int
    stages: int
    resident: int  # programs that a processor's registers must hold

    def launch(self, kernel: Any, problem: Problem, **constants: object) -> Launch:
        """For a kernel that is built on `tile_logits`."""
        constants["SHAPE"] = (problem.channels, problem.slots, self.rows, self.depth)
        constants["COLUMNS"] = self.columns
        return Launch(kernel, self.warps, self.stages, self.resident, **constants)


# Each table gives the first tile that holds the batch, or else its last.
# Short tiles are bound by memory and read 256 bytes of each class at a time. Tall ones leave
# room for two programs on a processor, so that one's softmax overlaps the other's product.
HOPPER = (Tile(16, 128, 128, 4, 3, 3), Tile(64, 128, 64, 4, 4, 2), Tile(128, 128, 64, 4, 3, 2))
AMPERE = (Tile(16, 128, 128, 4, 3, 2), Tile(64, 128, 64, 4, 4, 2), Tile(128, 128, 64, 4, 3, 2))
# These pass the weights through registers on their way to the tensor cores.
INT8 = (Tile(16, 128, 128, 4, 3, 3), Tile(64, 128, 64, 4, 4, 2), Tile(128, 128, 32, 4, 5, 2))
MASKED = (Tile(16, 128, 64, 4, 3, 2), Tile(64, 128, 64, 8, 3, 1), Tile(128, 128, 64, 8, 3, 1))
# float32, and rows whose length defeats 16-byte loads.
HEAVY = (Tile(16, 128, 32, 4, 3, 2), Tile(64, 128, 32, 8, 3, 1))
# One class a thread, and 16 bytes of each channel of the images.
SPARSE = (Tile(1, 256, 8, 4, 1, 4), Tile(8, 128, 8, 4, 1, 4), Tile(16, 128, 8, 8, 1, 2))
SPARSE_FLOAT32 = (Tile(1, 256, 8, 4, 1, 3), Tile(8, 128, 8, 8, 1, 2))


def _is_heavy(problem: Problem) -> bool:
    narrowest_row = problem.channels if problem.masked else problem.class_bytes
    return narrowest_row % 16 != 0 or problem.weight_type == torch.float32


def streaming_tile(problem: Problem, writes_logits: bool) -> Tile:
    """For the kernels that sweep all images over all classes."""
    table: tuple[Tile, ...]
    if problem.slots:
        table = SPARSE_FLOAT32 if problem.weight_type == torch.float32 else SPARSE
    elif _is_heavy(problem):
        table = HEAVY
    elif problem.masked:
        table = MASKED
    elif problem.weight_type == torch.int8:
        table = INT8
    else:
        table = HOPPER if is_hopper(problem.device) else AMPERE
    if writes_logits and not problem.slots:
        # A tile needs registers to write itself out, and the tallest have none to spare.
        table = tuple(t._replace(resident=min(t.resident, 2)) for t in table if t.rows <= 64)
    return next((tile for tile in table if problem.batch <= tile.rows), table[-1])


def wide_tile(problem: Problem, columns: int, crowded: bool) -> Tile:
    """For the kernels that hold `columns` classes of a few images at once.

    Programs that are many are `crowded` several to a processor; a few each take one whole.
    """
    plain = not (problem.masked or _is_heavy(problem))
    if crowded and plain:
        warps, resident = 4, 2 if columns > 128 else 3
    else:
        warps, resident = 8 if columns > 128 else 4, 1
    if problem.slots:
        return Tile(1, columns, 8, warps, 1, resident)
    step = 4096 if _is_heavy(problem) else 16384 if plain else 8192
    return Tile(16, columns, max(16, min(64, step // columns)), warps, 3, resident)
