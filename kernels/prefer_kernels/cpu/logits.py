"""All logits, with each class's mask applied inside the kernel."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from prefer_kernels.cpu.blocks import by_blocks, each_span
from prefer_kernels.cpu.compiling import Floats2, Kernel
from prefer_kernels.cpu.images import prepare
from prefer_kernels.cpu.products import exact_cycles, panel_logits, room_for_logits
from prefer_kernels.cpu.rows import KINDS, Stored, address, empty, narrow, stored
from prefer_kernels.cpu.simd import LANES
from prefer_kernels.threads import threads_for
from prefer_kernels.weights import Weights


def masked_logits(embeddings: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
    batch, channels = embeddings.shape
    matrix = stored(weights, channels)
    logits = empty((batch, matrix.classes), dtype)

    def score(rows: slice, spans: list[slice]) -> None:
        write_logits(prepare(embeddings, rows, matrix, None)[0], matrix, spans, logits[rows])

    by_blocks(score, batch, matrix.classes, threads_for(exact_cycles(batch, matrix)))
    return logits


def write_logits(images: np.ndarray, weights: Stored, spans: list[slice], out: Tensor) -> None:
    """Fill contiguous `out` [n, C] from prepared images."""
    each_span(partial(_write, images, weights, address(out), KINDS[out.dtype]), spans)


@Kernel
def _write(
    images: Floats2, weights: Stored, out: int, kind: int, part: int, start: int, stop: int
) -> None:
    room = room_for_logits(images, weights)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        panel_logits(images, weights, first, count, room)
        for row in range(len(images)):
            narrow(room.logits[row], count, out, kind, row * weights.classes + first)
