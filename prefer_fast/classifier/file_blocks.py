"""Checksums for blocks of a classifier file's classes, so that some can be read alone."""

import json
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefer_fast.errors import PreferError
from prefer_fast.ops.chunks import spans
from prefer_fast.runtime.tensor_file import TensorRecord, checksum

BLOCK_CLASSES = 16_384
_LARGE = ("weights.values", "weights.indices", "bitmap", "kept")


def describe_blocks(record: TensorRecord) -> dict[str, Any]:
    """The header's `blocks`, for a record in the form that a file holds."""
    tensors, notes = record
    blocks = list(spans(len(tensors["counts"]), BLOCK_CLASSES))
    bitmaps = [tensors["bitmap"][block].numpy() for block in blocks if "bitmap" in tensors]
    ends = list(accumulate(int(np.bitwise_count(bits).sum()) for bits in bitmaps))
    return {
        "weights": [
            checksum(_block(tensors, n, block, ends), "") for n, block in enumerate(blocks)
        ],
        "rest": checksum({n: t for n, t in tensors.items() if n not in _LARGE}, json.dumps(notes)),
        "kept_ends": ends,
    }


def read_blocks(file: Any, notes: dict[str, Any], wanted: range) -> tuple[TensorRecord, slice]:
    """A mapped file's record, with the weights of only the blocks that hold the `wanted` classes.

    Also gives the classes that those are.
    """
    notes, names = dict(notes), set(file.keys())
    described = notes.pop("blocks")
    tensors = {name: file.get_tensor(name).clone() for name in names.difference(_LARGE)}
    mapped = {name: file.get_tensor(name) for name in names.intersection(_LARGE)}
    blocks = list(spans(len(tensors["counts"]), BLOCK_CLASSES))
    numbers = range(wanted.start // BLOCK_CLASSES, (wanted.stop - 1) // BLOCK_CLASSES + 1)
    parts = [_block(mapped, n, blocks[n], described["kept_ends"]) for n in numbers]
    found = [checksum(tensors, json.dumps(notes)), *(checksum(part, "") for part in parts)]
    if found != [described["rest"], *(described["weights"][n] for n in numbers)]:
        raise PreferError("its checksum does not match")
    axis = int("weights.indices" in mapped)
    tensors |= {name: torch.cat([part[name] for part in parts], axis) for name in mapped}
    return TensorRecord(tensors, notes), slice(blocks[numbers[0]].start, blocks[numbers[-1]].stop)


def _block(
    tensors: Mapping[str, Tensor], number: int, classes: slice, kept_ends: list[int]
) -> dict[str, Tensor]:
    if "bitmap" in tensors:
        start, end = [0, *kept_ends][number : number + 2]
        return {"bitmap": tensors["bitmap"][classes], "kept": tensors["kept"][start:end]}
    if "weights.indices" in tensors:
        return {name: tensors[name][:, classes].contiguous() for name in _LARGE[:2]}
    return {"weights.values": tensors["weights.values"][classes]}
