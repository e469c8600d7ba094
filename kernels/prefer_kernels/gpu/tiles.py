"""Tile sizes for each GPU and problem.

They were chosen from the compiler's output (registers, spills, shared memory) and from byte
counts, not from timings. `python -m benchmarks.throughput --tune` times their rivals on a GPU.
Only Hopper's tiles use more than the 99 KiB of shared memory that every supported GPU has.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefer_kernels.gpu.launch import Launch
from prefer_kernels.weights import Weights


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
    block_m: int  # images
    block_n: int  # classes
    block_k: int  # channels, or slots, in one step
    num_warps: int
    num_stages: int
    per_sm: int  # programs that one SM's registers must hold

    def launch(self, kernel: Any, problem: Problem, **constants: object) -> Launch:
        """For a kernel that is built on `tile_logits`."""
        constants |= {"F": problem.channels, "SLOTS": problem.slots}
        constants |= {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        return Launch(kernel, self.num_warps, self.num_stages, self.per_sm, **constants)


# Each table gives the first tile that holds the batch, or else its last.
# Short tiles are bound by memory and read 256 bytes of each class at a time. Tall ones leave
# room for two programs on an SM, so that one's softmax overlaps the other's product.
HOPPER = (
    Tile(block_m=16, block_n=128, block_k=128, num_warps=4, num_stages=3, per_sm=3),
    Tile(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=4, per_sm=2),
    Tile(block_m=128, block_n=128, block_k=64, num_warps=4, num_stages=3, per_sm=2),
)
AMPERE = (
    Tile(block_m=16, block_n=128, block_k=128, num_warps=4, num_stages=3, per_sm=2),
    Tile(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=4, per_sm=2),
    Tile(block_m=128, block_n=128, block_k=64, num_warps=4, num_stages=3, per_sm=2),
)
# These pass the weights through registers on their way to the tensor cores.
INT8 = (
    Tile(block_m=16, block_n=128, block_k=128, num_warps=4, num_stages=3, per_sm=3),
    Tile(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=4, per_sm=2),
    Tile(block_m=128, block_n=128, block_k=32, num_warps=4, num_stages=5, per_sm=2),
)
MASKED = (
    Tile(block_m=16, block_n=128, block_k=64, num_warps=4, num_stages=3, per_sm=2),
    Tile(block_m=64, block_n=128, block_k=64, num_warps=8, num_stages=3, per_sm=1),
    Tile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3, per_sm=1),
)
# float32, and rows whose length defeats 16-byte loads.
HEAVY = (
    Tile(block_m=16, block_n=128, block_k=32, num_warps=4, num_stages=3, per_sm=2),
    Tile(block_m=64, block_n=128, block_k=32, num_warps=8, num_stages=3, per_sm=1),
)
# One class a thread, and 16 bytes of each channel of the images.
SPARSE = (
    Tile(block_m=1, block_n=256, block_k=8, num_warps=4, num_stages=1, per_sm=4),
    Tile(block_m=8, block_n=128, block_k=8, num_warps=4, num_stages=1, per_sm=4),
    Tile(block_m=16, block_n=128, block_k=8, num_warps=8, num_stages=1, per_sm=2),
)
SPARSE_FLOAT32 = (
    Tile(block_m=1, block_n=256, block_k=8, num_warps=4, num_stages=1, per_sm=3),
    Tile(block_m=8, block_n=128, block_k=8, num_warps=8, num_stages=1, per_sm=2),
)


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
        table = tuple(t._replace(per_sm=min(t.per_sm, 2)) for t in table if t.block_m <= 64)
    return next((tile for tile in table if problem.batch <= tile.block_m), table[-1])


def wide_tile(problem: Problem, block_n: int, many_programs: bool) -> Tile:
    """For the kernels that hold `block_n` classes of a few images at once.

    Programs that are many share an SM; a few each take one whole.
    """
    plain = not (problem.masked or _is_heavy(problem))
    if many_programs and plain:
        num_warps, per_sm = 4, 2 if block_n > 128 else 3
    else:
        num_warps, per_sm = 8 if block_n > 128 else 4, 1
    if problem.slots:
        return Tile(1, block_n, 8, num_warps, 1, per_sm)
    step = 4096 if _is_heavy(problem) else 16384 if plain else 8192
    return Tile(16, block_n, max(16, min(64, step // block_n)), num_warps, 3, per_sm)
