"""Images on their way into a product: scaled to unit length, rounded, and padded."""

import numpy as np
from torch import Tensor

from prefer_kernels.cpu.compiling import Kernel, helper
from prefer_kernels.cpu.rows import (
    FLOAT16,
    INT8,
    KINDS,
    Stored,
    address,
    address_of,
    array_at,
    narrow,
    padded,
    scratch,
    wide_dot,
    widen,
)


def prepare(
    embeddings: Tensor, rows: slice, weights: Stored, centre: Tensor | None
) -> tuple[np.ndarray, np.ndarray]:
    """Some `rows` of contiguous embeddings, as float32 [n, padded F], and their centre logits [n].

    With a `centre` [F] the images get unit length. Without one, those logits are zero.
    """
    source = address(embeddings), KINDS[embeddings.dtype], rows.start, rows.stop - rows.start
    return prepare_kernel(*source, address(centre), weights.kind, weights.channels)


@Kernel
def prepare_kernel(
    embeddings: int, kind: int, first: int, count: int, centre: int, weight_kind: int, channels: int
) -> tuple[np.ndarray, np.ndarray]:
    images = scratch(count + 1, padded(channels), np.float32)
    centre_logits, spare = np.zeros(count, np.float32), address_of(images[count])
    rounded_kind = FLOAT16 if weight_kind == INT8 else weight_kind
    for row in range(count):
        image = images[row]
        widen(embeddings, kind, (first + row) * channels, channels, image)
        if centre:
            _normalise(image)
            centre_logits[row] = wide_dot(array_at(centre, channels, np.float32), image)
        narrow(image, channels, spare, rounded_kind, 0)
        widen(spare, rounded_kind, 0, channels, image)
    return images[:count], centre_logits


@helper
def _normalise(image: np.ndarray) -> None:
    factor = np.float32(1 / np.sqrt(wide_dot(image, image)))
    for channel in range(len(image)):
        image[channel] *= factor
