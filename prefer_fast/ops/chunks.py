"""Cut long work into pieces, so that temporaries stay small."""

from collections.abc import Iterator

import torch

# A CPU wants temporaries that stay in its cache; a GPU wants few launches.
CPU_ELEMENTS = 1 << 19
GPU_ELEMENTS = 1 << 25


def spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def row_chunks(rows: int, row_elements: int, device: torch.device) -> Iterator[slice]:
    budget = CPU_ELEMENTS if device.type == "cpu" else GPU_ELEMENTS
    return spans(rows, max(1, budget // row_elements))
