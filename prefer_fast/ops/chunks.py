"""Cut long work into pieces, so that temporaries stay small."""

from collections.abc import Iterator

import torch

# Each thread of a CPU wants temporaries that stay in its cache; a GPU wants few launches.
CPU_ELEMENTS = 1 << 19
GPU_ELEMENTS = 1 << 25


def spans(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def chunk_elements(device: torch.device) -> int:
    return CPU_ELEMENTS * min(torch.get_num_threads(), 8) if device.type == "cpu" else GPU_ELEMENTS


def row_chunks(rows: int, row_elements: int, device: torch.device) -> Iterator[slice]:
    return spans(rows, max(1, chunk_elements(device) // row_elements))
