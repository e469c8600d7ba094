"""Score images against masked class weights.

Images are first rounded to the type of the weights (float16 for int8), as tensor cores need, and
products are summed in float32.
"""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from prefer_fast.choices import Backend
from prefer_fast.errors import PreferError
from prefer_fast.ops import reference
from prefer_fast.ops.accumulation import exact_products
from prefer_fast.ops.backends import kernels_for
from prefer_fast.ops.custom_op import custom_op, is_traced
from prefer_fast.ops.inputs import (
    Array,
    as_class_matrix,
    as_count,
    as_floats,
    as_mask,
    as_scale,
    check_device,
    check_extent,
)
from prefer_fast.ops.packing import PackedWeights
from prefer_fast.ops.ranking import TopK, empty_topk
from prefer_kernels.weights import ScreenCache, Weights


def masked_logits(
    images: Array,
    weights: Array | PackedWeights,
    mask: Array | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Unscaled logits [B, C], in the type that images and weights promote to.

    The arguments are as for `masked_topk`.
    """
    images, parts = checked_operands(images, weights, mask, None)
    return _masked_logits(images, *parts, backend)[0]


def masked_topk(
    images: Array,
    weights: Array | PackedWeights,
    mask: Array | None = None,
    k: int = 5,
    scale: float = 100.0,
    *,
    backend: Backend = "auto",
) -> TopK:
    """Each image's k best classes, with probabilities from a softmax over all of them.

    Args:
        images: Embeddings [B, F]. They are not scaled to unit length.
        weights: Class weights [C, F], or the result of `pack_weights`. A CPU may screen large
            packed ones in int8: classes and logits stay exact, and probabilities are right to 1%.
        mask: Bool [C, F], false for the channels that a class ignores.
        k: More than there are classes gives them all.
        scale: What logits are multiplied by.
        backend: `auto` is Triton on a GPU, Numba on an x86 CPU, and otherwise PyTorch.
    """
    if type(scale) is not float or not 0 < scale < inf:
        scale = as_scale(scale)
    return centred_topk(images, weights, mask, k, scale, None, None, backend)


def centred_topk(
    embeddings: Array,
    weights: Array | PackedWeights,
    mask: Array | None,
    k: int,
    scale: float,
    centre: Tensor | None,
    bias: float | None,
    backend: Backend,
) -> TopK:
    """`masked_topk`, with the `centre` and `bias` that `Kernels.masked_topk` explains."""
    if type(k) is not int or k < 1:
        k = as_count("k", k)
    images, parts = checked_operands(embeddings, weights, mask, centre)
    if is_traced():
        packed = isinstance(weights, PackedWeights)
        return TopK(*_masked_topk(images, *parts, k, scale, centre, bias, packed, backend))
    cache = weights.screen_cache() if isinstance(weights, PackedWeights) else None
    return TopK(*_topk(images, parts, k, scale, centre, bias, cache, backend))


def checked_operands(
    images: Array, weights: Array | PackedWeights, mask: Array | None, centre: Tensor | None
) -> tuple[Tensor, Weights]:
    """The kernels read raw memory, so every shape and type is checked here."""
    images = as_floats("images", images, "BF")
    shape: tuple[int, ...]
    if isinstance(weights, PackedWeights):
        parts, shape = weights.stored, weights.shape
        check_extent("weights", *shape)
    else:
        parts = Weights(as_class_matrix("weights", weights))
        shape = parts.values.shape
    if images.shape[1] != shape[1]:
        raise PreferError(f"images have {images.shape[1]} channels but weights have {shape[1]}")
    device = parts.values.device
    check_device("images", images, "weights", device)
    if centre is not None:
        check_device("the centre", centre, "weights", device)
        if centre.dtype != torch.float32 or centre.shape != shape[1:] or not centre.is_contiguous():
            raise PreferError(f"the centre must be a contiguous float32 [{shape[1]}]")
    if mask is not None:
        parts = Weights(*parts[:3], as_mask(mask, shape, device))
    return images, parts


def _logit_type(images: Tensor, values: Tensor) -> torch.dtype:
    return images.dtype if values.dtype in (images.dtype, torch.int8) else torch.float32


def _empty_logits(
    images: Tensor, values: Tensor, indices: Tensor | None, *_: object
) -> list[Tensor]:
    shape = (images.shape[0], Weights(values, indices).classes)
    return [images.new_empty(shape, dtype=_logit_type(images, values))]


@custom_op(_empty_logits)
def _masked_logits(
    images: Tensor,
    values: Tensor,
    indices: Tensor | None,
    scales: Tensor | None,
    mask: Tensor | None,
    backend: str,
) -> list[Tensor]:
    kernels, dtype = kernels_for(backend, images.device), _logit_type(images, values)
    batch, channels = images.shape
    if batch == 0:
        return _empty_logits(images, values, indices)
    # With nothing to fuse, cuBLAS is the kernel to beat. A long batch repays folding the mask.
    plain = indices is None and scales is None and (mask is None or batch >= channels)
    if backend == "auto" and images.is_cuda and plain and not torch.is_autocast_enabled("cuda"):
        return [_cublas_logits(images, values if mask is None else values.where(mask, 0), dtype)]
    weights = Weights(values, indices, scales, mask).contiguous()
    return [kernels.masked_logits(images.contiguous(), weights, dtype)]


def _cublas_logits(images: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    if images.dtype != values.dtype:
        images = images.to(values.dtype)
    with exact_products(values.device, values.dtype):
        if dtype == values.dtype:
            return torch.nn.functional.linear(images, values)
        return torch.mm(images, values.t(), out_dtype=dtype)


def _topk(
    images: Tensor,
    weights: Weights,
    k: int,
    scale: float,
    centre: Tensor | None,
    bias: float | None,
    cache: ScreenCache | None,
    backend: str,
) -> Sequence[Tensor]:
    kernels, k = kernels_for(backend, images.device), min(k, weights.classes)
    if images.shape[0] == 0:
        return empty_topk(images, k)
    arguments = images.contiguous(), weights.contiguous(), k, scale, centre, bias, cache
    if k <= kernels.MAX_K:
        return kernels.masked_topk(*arguments)
    # So many do not fit in a GPU's registers, so PyTorch ranks the kernels' logits.
    return reference.masked_topk(
        *arguments, lambda rows, own, dtype: kernels.masked_logits(rows, own.contiguous(), dtype)
    )


def _empty_topk(
    images: Tensor,
    values: Tensor,
    indices: Tensor | None,
    scales: Tensor | None,
    mask: Tensor | None,
    k: int,
    *_: object,
) -> list[Tensor]:
    return list(empty_topk(images, torch.sym_min(k, Weights(values, indices).classes)))


@custom_op(_empty_topk)
def _masked_topk(
    images: Tensor,
    values: Tensor,
    indices: Tensor | None,
    scales: Tensor | None,
    mask: Tensor | None,
    k: int,
    scale: float,
    centre: Tensor | None,
    bias: float | None,
    packed: bool,
    backend: str,
) -> list[Tensor]:
    """An operator takes only tensors, so it cannot keep a screen."""
    weights, cache = Weights(values, indices, scales, mask), ScreenCache(False) if packed else None
    return list(_topk(images, weights, k, scale, centre, bias, cache, backend))
