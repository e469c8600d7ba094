"""The image tower: normalised pixels [B, 3, H, W] to features [B, F]."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import open_clip
import torch
import torch.nn.functional as nnf
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn

from prefer_fast.encoders.blocks import Linear, Norm
from prefer_fast.encoders.precision import INPUT_DTYPE, attention_dtype, autocast_to, without_int8
from prefer_fast.encoders.resnet import FoldedResNet
from prefer_fast.encoders.transformer import PooledTransformer
from prefer_fast.ops import onednn
from prefer_fast.runtime.threads import across_cores, usable_threads

Tower = Callable[[Tensor], Tensor]


class ClassTokenViT:
    """A vision transformer that pools its class token, so its last block serves that token only."""

    def __init__(self, visual: Any, device: torch.device, dtype: torch.dtype) -> None:
        # float16 is chosen to be close to float32, and rounding every sum would triple its error.
        residual_dtype = torch.float32 if dtype in (torch.float16, torch.int8) else dtype
        self.patch = visual.patch_size
        self.embed = Linear(visual.conv1.weight.flatten(1), None, device, INPUT_DTYPE)
        self.class_token = visual.class_embedding.to(device, INPUT_DTYPE)
        self.positions = visual.positional_embedding.to(device, INPUT_DTYPE)
        self.norm = Norm(visual.ln_pre, device, INPUT_DTYPE, residual_dtype)
        by_products = attention_dtype(dtype) == torch.bfloat16 and onednn.serves(
            device, torch.bfloat16
        )
        self.attend = _attend_by_products if by_products else _attend
        self.transformer = PooledTransformer(
            visual.transformer, visual.ln_post, visual.proj, device, dtype, residual_dtype
        )

    @staticmethod
    def fits(visual: Any) -> bool:
        return (
            type(visual) is VisionTransformer
            and visual.attn_pool is None
            and visual.pool_type == "tok"
            and isinstance(visual.ln_pre, nn.LayerNorm)
            and PooledTransformer.fits(visual.transformer, visual.proj)
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        images, (height, width) = len(pixels), self.patch
        patches = pixels.unfold(2, height, height).unfold(3, width, width)
        patches = patches.permute(0, 2, 3, 1, 4, 5).reshape(-1, 3 * height * width)
        x = self.embed(patches).unflatten(0, (images, -1))
        x = torch.cat([self.class_token.expand(images, 1, -1), x], 1) + self.positions
        class_rows = torch.arange(images, device=x.device) * x.shape[1]
        x = self.norm(x.flatten(0, 1))
        return self.transformer(x, partial(self.attend, images), class_rows)


def _attend(images: int, qkv: Tensor) -> Tensor:
    queries, keys, values = qkv.unflatten(0, (images, -1)).permute(2, 0, 3, 1, 4)
    attended = nnf.scaled_dot_product_attention(queries, keys, values)
    return attended.transpose(1, 2).reshape(len(qkv), -1)


def _attend_by_products(images: int, qkv: Tensor) -> Tensor:
    """In bfloat16 on a CPU, twice as fast as torch's fused attention."""
    attended = qkv.new_empty(images, len(qkv) // images, *qkv.shape[2:])
    sums = qkv.new_empty(images, qkv.shape[2], attended.shape[1], 1)
    for out, total, tokens in zip(attended, sums, qkv.unflatten(0, (images, -1)), strict=True):
        queries, keys, values = tokens.permute(1, 2, 0, 3).contiguous()
        # A softmax that subtracts no maximum takes a third of the time.
        weights = (queries.mul_(queries.shape[-1] ** -0.5 / math.log(2)) @ keys.mT).exp2_()
        torch.sum(weights, -1, keepdim=True, out=total)
        torch.div(weights @ values, total, out=out.transpose(0, 1))
    if not 1e-30 < sums.min().item() <= sums.max().item() < 1e30:
        return _attend(images, qkv)
    return attended.view(len(qkv), -1)


def _without_autocast(layer: nn.Module, pixels: Tensor) -> Tensor:
    with autocast_to(INPUT_DTYPE, pixels.device):
        return type(layer).forward(layer, pixels)


def _by_cores(tower: Tower, pixels: Tensor) -> Tensor:
    """Each core takes images of its own, where they divide evenly. None then waits for another."""
    threads = usable_threads()
    if not pixels.is_cpu or len(pixels) % threads:
        return tower(pixels)
    return torch.cat(across_cores(tower, pixels.tensor_split(threads)))


def image_tower(model: Any, device: torch.device, dtype: torch.dtype) -> Tower:
    familiar = type(model) in (open_clip.CLIP, open_clip.CustomTextCLIP)
    if familiar and ClassTokenViT.fits(model.visual):
        return partial(_by_cores, ClassTokenViT(model.visual, device, dtype))
    dtype = without_int8(dtype, "image")
    if (
        familiar
        and type(model.visual) is ModifiedResNet
        and type(model.visual.bn1) is nn.BatchNorm2d
    ):
        return partial(_by_cores, FoldedResNet(model.visual, device, dtype))
    model.to(device)
    input_layer = next((m for m in model.visual.modules() if isinstance(m, nn.Conv2d)), None)
    if input_layer is not None:
        input_layer.forward = partial(_without_autocast, input_layer)  # type: ignore[method-assign]

    def through_open_clip(pixels: Tensor) -> Tensor:
        with autocast_to(dtype, device):
            return model.encode_image(pixels)

    return through_open_clip
