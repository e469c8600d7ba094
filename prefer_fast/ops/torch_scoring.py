"""The PyTorch back end of scoring, which holds one tile of logits at a time."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from prefer_fast.ops import onednn
from prefer_fast.ops.accumulation import exact_products
from prefer_fast.ops.chunks import chunk_elements, even_spans, row_chunks, spans
from prefer_fast.ops.ranking import TopK, empty_topk, merge_topk, topk_of_logits
from prefer_fast.runtime.threads import (
    across_cores,
    lightly,
    on_free_cores,
    on_one_core,
    usable_threads,
)

# The values, indices and scales of `PackedWeights`, and a mask.
Weights: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
# From images, weights and a scale, their scaled float32 logits.
Scorer: TypeAlias = Callable[[Tensor, Weights, float], Tensor]

TILE_ROWS = 512
# A job within both limits takes a core about 10 ms at most.
_SHORT_WEIGHTS = 1 << 24
_SHORT_PRODUCT = 1 << 30


def count_classes(weights: Weights) -> int:
    return weights[0].shape[0 if weights[1] is None else 1]


def some_classes(weights: Weights, classes: slice | Tensor) -> Weights:
    """A slice of the classes, or a copy of those at int64 positions."""

    def take(part: Tensor, axis: int) -> Tensor:
        if isinstance(classes, Tensor):
            return part.index_select(axis, classes)
        return part[:, classes] if axis else part[classes]

    values, indices, scales, mask = weights
    return (
        take(values, 0 if indices is None else 1),
        None if indices is None else take(indices, 1),
        None if scales is None else take(scales, 0),
        None if mask is None else take(mask, 0),
    )


def rounded_for(images: Tensor, stored: torch.dtype) -> Tensor:
    """float32 images, rounded as the tensor cores would, so that the back ends agree."""
    if stored != torch.float32:
        images = images.to(torch.float16 if stored == torch.int8 else stored)
    return images if images.dtype == torch.float32 else images.float()


def scaled_logits(images: Tensor, weights: Weights, scale: float) -> Tensor:
    """float32 [B, C]. The weights are widened a piece at a time, never as a whole."""
    values, indices, scales, mask = weights
    stored = values.dtype
    images = rounded_for(images, stored)
    if stored == torch.float32 and indices is None and mask is None:
        logits = float_product(images, values, values.numel())
    else:
        logits = images.new_empty((images.shape[0], count_classes(weights)))
        (_dense_logits if indices is None else _sparse_logits)(images, weights, logits)
    if scales is not None:
        logits.mul_(scales)
    return logits if scale == 1 else logits.mul_(scale)


def float_product(images: Tensor, matrix: Tensor, whole: int) -> Tensor:
    """float32 [B, F] times the transpose of [n, F]. Neither route is lowered by autocast.

    The route goes by the size of the `whole` matrix, so that all its pieces are summed alike.
    """
    batch = images.shape[0]
    repays_set_up = (batch + 3) * whole >= 1 << 21
    device = images.device
    with exact_products(device):
        if repays_set_up and matrix.is_contiguous() and onednn.serves(device, matrix.dtype, False):
            return onednn.linear(images.contiguous(), matrix)
        return torch.mm(images, matrix.t(), out=images.new_empty((batch, matrix.shape[0])))


def _dense_logits(images: Tensor, weights: Weights, logits: Tensor) -> None:
    values, _, _, mask = weights
    classes, channels = values.shape
    step = max(1, chunk_elements(images.device, roomy=len(images) > 32) // channels)
    widened = images.new_empty((min(step, classes), channels))
    for rows in spans(classes, step):
        piece = widened[: rows.stop - rows.start].copy_(values[rows])
        if mask is not None:
            piece.masked_fill_(~mask[rows], 0)
        logits[:, rows] = float_product(images, piece, values.numel())


def _sparse_logits(images: Tensor, weights: Weights, logits: Tensor) -> None:
    table = images.T.contiguous()
    for rows in row_chunks(logits.shape[1], max(len(weights[0]), len(images)), images.device):
        values, indices, _, mask = some_classes(weights, rows)
        assert indices is not None
        if mask is not None:
            values = torch.where(mask.T.gather(0, indices.long()), values, 0)
        if len(images) == 1:
            picked = images[0].index_select(0, indices.int().flatten()).view(values.shape)
            logits[0, rows] = picked.mul_(values).sum(0)
        else:
            slots, factors = indices.T.int().contiguous(), values.T.float().contiguous()
            logits[:, rows] = embedding_bag(slots, table, mode="sum", per_sample_weights=factors).T


def masked_logits(images: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return scaled_logits(images, weights, 1.0)
    logits = images.new_empty((len(images), count_classes(weights)), dtype=dtype)
    for rows in spans(len(images), TILE_ROWS):
        for classes in spans(logits.shape[1], _tile_width(images)):
            part = some_classes(weights, classes)
            logits[rows, classes] = scaled_logits(images[rows], part, 1.0)
    return logits


def _tile_width(images: Tensor) -> int:
    return chunk_elements(images.device, roomy=True) // min(images.shape[0], TILE_ROWS)


def masked_topk(images: Tensor, weights: Weights, k: int, scale: float, scorer: Scorer) -> TopK:
    if not images.is_cpu:
        return topk_in_tiles(images, weights, k, scale, scorer)
    (batch, channels), values, classes = images.shape, weights[0], count_classes(weights)
    size = values.numel()
    if size <= _SHORT_WEIGHTS and batch * max(size, classes * 512) <= _SHORT_PRODUCT:
        kind = batch, channels, classes, size, k, values.dtype, weights[3] is None
        return on_free_cores(kind, lambda: topk_of_logits(scorer(images, weights, scale), k))
    threads = usable_threads()
    # A thread with rows of its own reads all the weights, and one with classes needs a merge.
    if batch >= threads * 128:
        return rows_across_cores(lambda own: topk_in_tiles(own, weights, k, scale, scorer), images)
    parts = across_cores(
        lambda own: _topk_among(own, images, weights, k, scale, scorer),
        even_spans(classes, min(threads, classes)),
    )
    return on_one_core(merge_topk, parts, k)


def topk_of_product(
    images: Tensor, weights: Weights, k: int, scale: float, product: Callable[[Tensor], Tensor]
) -> TopK:
    """On a CPU, by a `product` with all of the few classes' values at once."""
    (batch, channels), classes = images.shape, count_classes(weights)
    values, _, scales, _ = weights

    def topk_of(rows: Tensor) -> TopK:
        logits = product(rounded_for(rows, values.dtype))
        return topk_of_logits((logits if scales is None else logits.mul_(scales)).mul_(scale), k)

    step = _SHORT_PRODUCT // (classes * max(channels, 512)) + 1
    with exact_products(values.device):
        if batch <= step:
            return on_free_cores((batch, channels, classes, k), topk_of, images)
        return rows_across_cores(lambda own: topk_by_rows(topk_of, own, k, step), images)


def rows_across_cores(topk_of: Callable[[Tensor], TopK], images: Tensor) -> TopK:
    parts = across_cores(topk_of, images.tensor_split(min(usable_threads(), len(images))))
    return on_one_core(TopK._make, map(torch.cat, zip(*parts, strict=True)))


def topk_by_rows(topk_of: Callable[[Tensor], TopK], images: Tensor, k: int, step: int) -> TopK:
    if len(images) <= step:
        return topk_of(images)
    # No small result may outlive many tiles: each would pin a freed tile's worth of the heap.
    answer = empty_topk(images, k)
    for rows in spans(len(images), step):
        for whole, piece in zip(answer, topk_of(images[rows]), strict=True):
            whole[rows] = piece
    return answer


def _topk_among(
    classes: slice, images: Tensor, weights: Weights, k: int, scale: float, scorer: Scorer
) -> TopK:
    top = topk_in_tiles(images, some_classes(weights, classes), k, scale, scorer)
    top.indices.add_(classes.start)
    return top


def topk_in_tiles(images: Tensor, weights: Weights, k: int, scale: float, scorer: Scorer) -> TopK:
    batch, classes, width = images.shape[0], count_classes(weights), _tile_width(images)
    if batch * classes <= width * min(batch, TILE_ROWS):
        return topk_of_logits(scorer(images, weights, scale), k)

    def topk_of(rows: Tensor) -> TopK:
        parts: list[TopK] = []
        for columns in spans(classes, width):
            parts.append(_topk_among(columns, rows, weights, k, scale, scorer))
            if len(parts) > 1 + k // width:
                parts = [merge_topk(parts, k)]
        return merge_topk(parts, k) if parts[1:] else parts[0]

    # A large k is held for all of a step's rows, and several times over while it is merged.
    step = TILE_ROWS * max(1, width // classes) if k <= width else max(1, TILE_ROWS * width // k)
    return topk_by_rows(topk_of, images, min(k, classes), step)


def cosine_topk(
    embeddings: Tensor,
    topk_of: Callable[[Tensor], TopK],
    scale: float,
    centre: Tensor,
    bias: float | None,
) -> TopK:
    images, common = lightly(unit_and_common, embeddings, centre, scale, bias or 0.0)
    top = topk_of(images)
    logits = top.logits + common[:, None]
    probabilities = top.probabilities if bias is None else logits.sigmoid()
    return TopK(top.indices, logits, probabilities, top.log_normaliser + common)


def unit_and_common(
    embeddings: Tensor, centre: Tensor, scale: float, bias: float
) -> tuple[Tensor, Tensor]:
    """Unit images [B, F], and the part [B] of their logits that all classes share."""
    embeddings = embeddings.float()
    # In float64, where no float32's square overflows or vanishes.
    lengths = torch.linalg.vector_norm(embeddings, dim=1, keepdim=True, dtype=torch.float64)
    images = embeddings * lengths.reciprocal().float()
    common = (images * centre).sum(1).mul_(scale)
    return images, common.add_(bias) if bias else common
