"""Score images against masked class weights.

Images are first rounded to the type of the weights (float16 for int8), as tensor cores need, and
products are summed in float32.
"""

from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from prefer_fast.choices import Backend
from prefer_fast.errors import PreferError
from prefer_fast.ops import copies, screened_topk, torch_scoring
from prefer_fast.ops.accumulation import exact_products
from prefer_fast.ops.backends import kernels, resolve_backend
from prefer_fast.ops.custom_op import custom_op
from prefer_fast.ops.inputs import (
    Array,
    as_class_matrix,
    as_count,
    as_floats,
    as_mask,
    as_scale,
    check_device,
)
from prefer_fast.ops.packing import PackedWeights
from prefer_fast.ops.ranking import TopK, empty_topk
from prefer_fast.ops.torch_scoring import Weights, count_classes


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
    return _masked_logits(*checked_operands(images, weights, mask), backend)[0]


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
        backend: `auto` is Triton on a GPU that it supports, and otherwise PyTorch.
    """
    if type(k) is not int or k < 1:
        k = as_count("k", k)
    if type(scale) is not float or not 0 < scale < inf:
        scale = as_scale(scale)
    operands, packed = checked_operands(images, weights, mask), isinstance(weights, PackedWeights)
    return TopK(*_masked_topk(*operands, k, scale, None, None, packed, backend))


def cosine_topk(
    embeddings: Array,
    weights: PackedWeights,
    centre: Tensor,
    k: int,
    scale: float,
    bias: float | None,
    backend: Backend,
) -> TopK:
    """`masked_topk` of embeddings [B, F] scaled to unit length, against `weights + centre`.

    With a `bias`, that is added to the scaled logits and the probabilities are their sigmoids.
    The centre is a contiguous float32 [F], and neither it nor `scale` is checked.
    """
    if type(k) is not int or k < 1:
        k = as_count("k", k)
    operands = checked_operands(embeddings, weights, None)
    return TopK(*_masked_topk(*operands, k, scale, centre, bias, True, backend))


def checked_operands(
    images: Array, weights: Array | PackedWeights, mask: Array | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    images = as_floats("images", images, "BF")
    shape: tuple[int, ...]
    if isinstance(weights, PackedWeights):
        values, indices, scales = weights.values, weights.indices, weights.scales
        shape = weights.shape
    else:
        values, indices, scales = as_class_matrix("weights", weights), None, None
        shape = values.shape
    if images.shape[1] != shape[1]:
        raise PreferError(f"images have {images.shape[1]} channels but weights have {shape[1]}")
    device = values.device
    check_device("images", images, "weights", device)
    return images, values, indices, scales, None if mask is None else as_mask(mask, shape, device)


def _logit_type(images: Tensor, values: Tensor) -> torch.dtype:
    return images.dtype if values.dtype in (images.dtype, torch.int8) else torch.float32


def _empty_logits(
    images: Tensor, values: Tensor, indices: Tensor | None, *_: object
) -> list[Tensor]:
    shape = (images.shape[0], count_classes((values, indices, None, None)))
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
    weights, dtype = (values, indices, scales, mask), _logit_type(images, values)
    chosen = resolve_backend(backend, images.device)
    batch, channels = images.shape
    if batch == 0:
        return _empty_logits(images, values, indices)
    if chosen == "torch":
        return [torch_scoring.masked_logits(images, weights, dtype)]
    # With nothing to fuse, cuBLAS is the kernel to beat. A long batch repays folding the mask.
    plain = indices is None and scales is None and (mask is None or batch >= channels)
    if backend == "auto" and plain and not torch.is_autocast_enabled("cuda"):
        return [_cublas_logits(images, values if mask is None else values.where(mask, 0), dtype)]
    return [kernels().masked_logits(images.contiguous(), contiguous(weights), dtype)]


def _cublas_logits(images: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    if images.dtype != values.dtype:
        images = images.to(values.dtype)
    with exact_products(values.device, values.dtype):
        if dtype == values.dtype:
            return torch.nn.functional.linear(images, values)
        return torch.mm(images, values.t(), out_dtype=dtype)


def _empty_topk(
    images: Tensor,
    values: Tensor,
    indices: Tensor | None,
    scales: Tensor | None,
    mask: Tensor | None,
    k: int,
    *_: object,
) -> list[Tensor]:
    classes = count_classes((values, indices, scales, mask))
    return list(empty_topk(images, torch.sym_min(k, classes)))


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
    weights = (values, indices, scales, mask)
    chosen = resolve_backend(backend, images.device)
    if images.shape[0] == 0:
        return _empty_topk(images, *weights, k)
    k = min(k, count_classes(weights))
    if chosen == "triton" and k <= kernels().MAX_K:  # more are too many to rank in registers
        images, weights = images.contiguous(), contiguous(weights)
        return list(kernels().masked_topk(images, weights, k, scale, centre, bias))
    if chosen == "torch" and packed and images.is_cpu:
        topk_of = partial(_packed_topk, weights, k, scale)
    else:
        scorer = _kernel_logits if chosen == "triton" else torch_scoring.scaled_logits
        topk_of = partial(
            torch_scoring.masked_topk, weights=weights, k=k, scale=scale, scorer=scorer
        )
    if centre is None:
        return list(topk_of(images))
    return list(torch_scoring.cosine_topk(images, topk_of, scale, centre, bias))


def _packed_topk(weights: Weights, k: int, scale: float, images: Tensor) -> TopK:
    """On a CPU. Packed weights are used many times, which repays a copy in a faster form."""
    channels = images.shape[1]
    if weights[3] is None and count_classes(weights) * channels <= copies.MOST_WIDENED_ELEMENTS:
        product = copies.copy_of(weights, channels, copies.Widened)
        return torch_scoring.topk_of_product(images, weights, k, scale, product)
    if screened_topk.serves(weights, k):
        return screened_topk.masked_topk(images, weights, k, scale)
    return torch_scoring.masked_topk(images, weights, k, scale, torch_scoring.scaled_logits)


def _kernel_logits(images: Tensor, weights: Weights, scale: float) -> Tensor:
    logits = kernels().masked_logits(images.contiguous(), contiguous(weights), torch.float32)
    return logits.mul_(scale)


def contiguous(weights: Weights) -> Any:
    return [None if tensor is None else tensor.contiguous() for tensor in weights]
