"""The image tower: normalised pixels [B, 3, H, W] to features [B, F]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prefer_fast.encoders.attention import attention, is_by_products
from prefer_fast.encoders.blocks import Linear, Norm
from prefer_fast.encoders.cores import a_core_each
from prefer_fast.encoders.precision import INPUT_DTYPE, autocast_to, without_int8
from prefer_fast.encoders.resnet import FoldedResNet
from prefer_fast.encoders.transformer import PooledTransformer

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
        self.transformer = PooledTransformer(
            visual.transformer, visual.ln_post, visual.proj, device, dtype, residual_dtype
        )

    @staticmethod
    def fits(model: Any) -> bool:
        import open_clip

        visual = model.visual
        return (
            type(model) in (open_clip.CLIP, open_clip.CustomTextCLIP)
            and type(visual) is open_clip.transformer.VisionTransformer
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
        return self.transformer(x, partial(_attend, images), class_rows)


def _attend(images: int, qkv: Tensor, pooled: bool) -> Tensor:
    """An `Attend` within each image, whose class token is pooled."""
    tokens = qkv.unflatten(0, (images, -1)).permute(0, 2, 3, 1, 4)
    attended = []
    # One image's scores stay in the cache.
    for part in tokens.split(1 if is_by_products(qkv) else images):
        queries, keys, values = part.unbind(1)
        queries = queries[:, :, :1] if pooled else queries
        attended.append(attention(queries, keys, values).transpose(1, 2))
    return (torch.cat(attended) if attended[1:] else attended[0]).flatten(2).flatten(0, 1)


def _without_autocast(layer: nn.Module, pixels: Tensor) -> Tensor:
    with autocast_to(INPUT_DTYPE, pixels.device):
        return type(layer).forward(layer, pixels)


def _by_cores(tower: Tower, pixels: Tensor) -> Tensor:
    """Each core takes images of its own, where they divide evenly. None then waits for another."""
    threads = torch.get_num_threads()
    if not pixels.is_cpu or len(pixels) % threads:
        return tower(pixels)
    return torch.cat(a_core_each(tower, pixels.tensor_split(threads)))


def own_tower(visual: Any, device: torch.device, dtype: torch.dtype) -> Tower:
    """For a model that `has_own_tower`. It needs no open_clip."""
    if hasattr(visual, "class_embedding"):
        return partial(_by_cores, ClassTokenViT(visual, device, dtype))
    return partial(_by_cores, FoldedResNet(visual, device, without_int8(dtype, "image")))


def has_own_tower(model: Any) -> bool:
    return ClassTokenViT.fits(model) or FoldedResNet.fits(model)


def image_tower(model: Any, device: torch.device, dtype: torch.dtype) -> Tower:
    if has_own_tower(model):
        return own_tower(model.visual, device, dtype)
    dtype = without_int8(dtype, "image")
    model.to(device)
    input_layer = next((m for m in model.visual.modules() if isinstance(m, nn.Conv2d)), None)
    if input_layer is not None:
        input_layer.forward = partial(_without_autocast, input_layer)  # type: ignore[method-assign]

    def through_open_clip(pixels: Tensor) -> Tensor:
        with autocast_to(dtype, device):
            return model.encode_image(pixels)

    return through_open_clip
