"""Cut long work into pieces, so that temporaries stay small."""

from collections.abc import Iterator

import torch

# Each thread of a CPU wants temporaries that stay in its cache; a GPU wants few launches.
CPU_ELEMENTS = 1 << 19
GPU_ELEMENTS = 1 << 25


def spans(stop: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def even_spans(count: int, parts: int) -> list[slice]:
    """`parts` runs that differ in length by one at most."""
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def chunk_elements(device: torch.device, roomy: bool = False) -> int:
    """`roomy` is for a matrix product's work, which gains more from size than from the cache."""
    if device.type != "cpu":
        return GPU_ELEMENTS
    return CPU_ELEMENTS * min(torch.get_num_threads(), 8) * (4 if roomy else 1)


def row_chunks(rows: int, row_elements: int, device: torch.device) -> Iterator[slice]:
    return spans(rows, max(1, chunk_elements(device) // row_elements))
