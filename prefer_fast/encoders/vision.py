"""The image tower: normalised pixels [B, 3, H, W] to features [B, F]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import open_clip
import torch
import torch.nn.functional as nnf
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn

from prefer_fast.encoders.blocks import Linear, Norm, PooledTransformer
from prefer_fast.encoders.precision import INPUT_DTYPE, autocast_to
from prefer_fast.encoders.resnet import FoldedResNet
from prefer_fast.ops import onednn


class ClassTokenViT:
    """A vision transformer that pools its class token, so its last block serves that token only."""

    def __init__(self, visual: Any, device: torch.device, dtype: torch.dtype) -> None:
        # float16 is chosen to be close to float32, and rounding every sum would triple its error.
        residual_dtype = torch.float32 if dtype == torch.float16 else dtype
        self.patch = visual.patch_size
        self.embed = Linear(visual.conv1.weight.flatten(1), None, device, INPUT_DTYPE)
        self.class_token = visual.class_embedding.to(device, INPUT_DTYPE)
        self.positions = visual.positional_embedding.to(device, INPUT_DTYPE)
        self.norm = Norm(visual.ln_pre, device, INPUT_DTYPE, residual_dtype)
        by_products = dtype == torch.bfloat16 and onednn.serves(device, dtype)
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
    for out, tokens in zip(attended, qkv.unflatten(0, (images, -1)), strict=True):
        queries, keys, values = tokens.permute(1, 2, 0, 3).contiguous()
        weights = (queries.mul_(queries.shape[-1] ** -0.5) @ keys.mT).softmax(-1)
        out.copy_((weights @ values).transpose(0, 1))
    return attended.view(len(qkv), -1)


def _without_autocast(layer: nn.Module, pixels: Tensor) -> Tensor:
    with autocast_to(INPUT_DTYPE, pixels.device):
        return type(layer).forward(layer, pixels)


def image_tower(model: Any, device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    if type(model) in (open_clip.CLIP, open_clip.CustomTextCLIP):
        if ClassTokenViT.fits(model.visual):
            return ClassTokenViT(model.visual, device, dtype)
        if type(model.visual) is ModifiedResNet and type(model.visual.bn1) is nn.BatchNorm2d:
            return FoldedResNet(model.visual, device, dtype)
    model.to(device)
    input_layer = next((m for m in model.visual.modules() if isinstance(m, nn.Conv2d)), None)
    if input_layer is not None:
        input_layer.forward = partial(_without_autocast, input_layer)  # type: ignore[method-assign]

    def through_open_clip(pixels: Tensor) -> Tensor:
        with autocast_to(dtype, device):
            return model.encode_image(pixels)

    return through_open_clip
