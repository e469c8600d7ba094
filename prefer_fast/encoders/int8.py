"""The rotation that prepares an encoder's vectors for int8.

A few channels of CLIP's vectors are huge, and would take all 8 bits. Rotating both sides of a
product spreads those channels out, and leaves the product as it was.
"""

from functools import cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from prefer_fast.encoders import onednn


@cache
def _rotation(block: int, dtype: torch.dtype) -> Tensor:
    """A packed Hadamard matrix, whose entries of ±1/4 or ±1/8 are exact in every type."""
    matrix = torch.ones(1, 1, device="cpu", dtype=dtype)
    while len(matrix) < block:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    # Without mixed signs, whatever a block's channels have in common would gather in the first.
    signs = torch.randint(2, (block,), generator=torch.Generator().manual_seed(0), device="cpu")
    return onednn.pack_linear(matrix * (2 * signs - 1) * block**-0.5)


def rotate(rows: Tensor, block: Literal[16, 64] = 64) -> Tensor:
    """[N, F] with each `block` of channels rotated. F is padded to whole blocks."""
    if spare := -rows.shape[1] % block:
        rows = pad(rows, (0, spare))
    return onednn.linear(rows.reshape(-1, block), _rotation(block, rows.dtype)).view(rows.shape)
