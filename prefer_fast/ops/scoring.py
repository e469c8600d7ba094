"""Score images against masked class weights."""

import torch
from torch import Tensor

from prefer_fast.choices import Backend
from prefer_fast.errors import PreferError
from prefer_fast.ops.backends import resolve_backend
from prefer_fast.ops.chunks import spans
from prefer_fast.ops.inputs import (
    Array,
    as_class_matrix,
    as_count,
    as_floats,
    as_mask,
    check_device,
)
from prefer_fast.ops.packing import PackedWeights
from prefer_fast.ops.ranking import TopK, best_columns, merge_topk


def masked_logits(
    images: Array,
    weights: Array | PackedWeights,
    mask: Array | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Unscaled logits [B, C] of images [B, F] against weights [C, F]."""
    images = as_floats("images", images, "BF")
    if not isinstance(weights, PackedWeights):
        matrix = as_class_matrix("weights", weights)
        weights = PackedWeights(matrix, None, None, (matrix.shape[0], matrix.shape[1]))
    if images.shape[1] != weights.shape[1]:
        raise PreferError(
            f"images have {images.shape[1]} channels but weights have {weights.shape[1]}"
        )
    check_device("images", images, "weights", weights.device)
    resolve_backend(backend, images.device)
    dense = weights.dense()
    if mask is not None:
        dense = torch.where(as_mask(mask, weights.shape, weights.device), dense, 0)
    return images.float() @ dense.T


def masked_topk(
    images: Array,
    weights: Array | PackedWeights,
    mask: Array | None = None,
    k: int = 5,
    scale: float = 100.0,
    *,
    backend: Backend = "auto",
) -> TopK:
    """Each image's k best classes, with probabilities from a softmax over all of them."""
    logits = masked_logits(images, weights, mask, backend=backend) * scale
    parts = []
    for rows in spans(logits.shape[1], 4096):
        best, columns = best_columns(logits[:, rows], as_count("k", k))
        total = logits[:, rows].logsumexp(1)
        parts.append(TopK(columns + rows.start, best, (best - total[:, None]).exp(), total))
    return merge_topk(parts, k)
