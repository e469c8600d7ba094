"""Logits and top-k, a tile at a time, so that neither [B, C] nor float32 [C, F] is held."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prefer_fast.ops.accumulation import exact_products
from prefer_fast.ops.chunks import chunk_elements, row_chunks, spans
from prefer_fast.ops.packing import dense_values
from prefer_fast.ops.ranking import TopK, empty_topk, merge_topk, topk_of_logits
from prefer_kernels.weights import ScreenCache, Weights

TILE_ROWS = 512


def masked_logits(images: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
    images = images.to(weights.image_dtype).float()
    (batch, channels), device = images.shape, images.device
    logits = images.new_empty((batch, weights.classes), dtype=dtype)
    for classes in row_chunks(weights.classes, max(channels, batch // 8), device):
        own = weights.take(classes)
        matrix = dense_values(own, channels).float()
        if own.mask is not None:
            matrix = matrix.where(own.mask, 0)
        with exact_products(device):  # `out` keeps autocast away
            tile = torch.mm(images, matrix.T, out=images.new_empty((batch, len(matrix))))
        logits[:, classes] = tile if own.scales is None else tile.mul_(own.scales)
    return logits


def unit_and_common(
    embeddings: Tensor, centre: Tensor | None, scale: float, bias: float
) -> tuple[Tensor, Tensor]:
    """Images [B, F], of unit length given a `centre`, and what [B] all their logits share."""
    if centre is None:
        return embeddings, embeddings.new_full((len(embeddings),), bias, dtype=torch.float32)
    embeddings = embeddings.float()
    # In float64, where no float32's square overflows or vanishes.
    lengths = torch.linalg.vector_norm(embeddings, dim=1, keepdim=True, dtype=torch.float64)
    images = embeddings * lengths.reciprocal().float()
    return images, (images * centre).sum(1) * scale + bias


def masked_topk(
    embeddings: Tensor,
    weights: Weights,
    k: int,
    scale: float,
    centre: Tensor | None = None,
    bias: float | None = None,
    cache: ScreenCache | None = None,
    logits_of: Callable[[Tensor, Weights, torch.dtype], Tensor] = masked_logits,
) -> Sequence[Tensor]:
    images, common = unit_and_common(embeddings, centre, scale, bias or 0.0)
    tile = 4 * chunk_elements(images.device)
    width = min(weights.classes, max(k, tile // min(len(images), TILE_ROWS)))
    # No small result may outlive many tiles: each would pin a freed tile's worth of the heap.
    top = empty_topk(images, k)
    for rows in spans(len(images), max(1, tile // width)):
        best: list[TopK] = []
        for classes in spans(weights.classes, width):
            logits = logits_of(images[rows], weights.take(classes), torch.float32)
            best.append(topk_of_logits(logits.mul_(scale), k))
            best[-1].indices.add_(classes.start)
            best = [merge_topk(best, k)] if best[1:] else best
        for whole, piece in zip(top, best[0], strict=True):
            whole[rows] = piece
    logits = top.logits + common[:, None]
    probabilities = top.probabilities if bias is None else logits.sigmoid()
    return top.indices, logits, probabilities, top.log_normaliser + common
