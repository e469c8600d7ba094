"""Top-k in one kernel, for vocabularies so small that one tile holds every class."""

import triton
import triton.language as tl

from prefer_kernels.ordering import best_keys, make_keys
from prefer_kernels.products import tile_logits
from prefer_kernels.softmax import combine_partials, store_answer


@triton.jit(do_not_specialize=["batch", "k"])
def small_kernel(
    images: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    best_indices: tl.tensor,
    best_logits: tl.tensor,
    probabilities: tl.tensor,
    normalisers: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = SHAPE[2]
    first_row = tl.program_id(0) * ROWS
    columns = tl.arange(0, COLUMNS)
    weights = (values, indices, scales, mask)
    logits = tile_logits(images, weights, first_row, batch, columns, classes, SHAPE)
    real = columns[None, :] < classes
    _, total = combine_partials(tl.where(real, logits, float("-inf")), 1.0, scale)
    best = best_keys(make_keys(logits, columns[None, :], real), k, K, True)
    outputs = (best_indices, best_logits, probabilities, normalisers)
    store_answer(outputs, first_row + tl.arange(0, ROWS)[:, None], batch, best, total, k, scale)
