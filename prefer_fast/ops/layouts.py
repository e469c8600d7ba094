"""When a GPU should multiply sparse weights as dense ones."""

import torch
from torch import Tensor

from prefer_fast.ops.packing import PackedWeights

# Of the GPU's whole memory and not of what is free, so that every run takes the same route.
DENSE_COPY_SHARE = 1 / 4
SPARSE_TILE_ROWS = 16


def dense_copy(weights: PackedWeights) -> Tensor | None:
    """The stored values as [C, F], where they are sparse and on a GPU with room."""
    if weights.layout == "dense" or weights.device.type != "cuda":
        return None
    classes, channels = weights.shape
    memory = torch.cuda.get_device_properties(weights.device).total_memory
    if classes * channels * weights.dtype.itemsize > DENSE_COPY_SHARE * memory:
        return None
    return weights.dense_values(weights.dtype)


def prefers_dense(batch: int) -> bool:
    """The sparse kernel reads the weights again for each tile, and uses no tensor cores."""
    return batch > SPARSE_TILE_ROWS
