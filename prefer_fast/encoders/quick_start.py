"""A saved classifier's ViT or ResNet, straight from the downloaded checkpoint.

Importing open_clip and building both towers is most of the time that a few pictures take. The
classifier's file has the few settings that a checkpoint lacks, and a hash to prove the weights.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from prefer_fast.choices import Precision
from prefer_fast.encoders.encoder import Encoder
from prefer_fast.encoders.identity import ModelIdentity, Recipe
from prefer_fast.encoders.pixels import Preprocessor
from prefer_fast.encoders.precision import tower_dtypes
from prefer_fast.encoders.vision import own_tower
from prefer_fast.errors import PreferError


class QuickEncoder(Encoder):
    """It loads the whole model only for texts, or for a job that keeps its steps."""

    def __init__(
        self, identity: ModelIdentity, visual: nn.Module, device: torch.device, precision: Precision
    ) -> None:
        self.identity, self.name, self._visual = identity, identity.name, visual
        self.device, self.precision, self._tokenizer = device, precision, None
        plain_vit = hasattr(visual, "class_embedding")
        self.text_dtype, self.image_dtype = tower_dtypes(precision, device, plain_vit)

    @classmethod
    def find(
        cls, identity: ModelIdentity, device: torch.device, precision: Precision
    ) -> "QuickEncoder | None":
        """None unless the very weights of `identity` are in the hub's cache."""
        from huggingface_hub import try_to_load_from_cache

        recipe, image = identity.recipe, identity.image
        path = recipe and try_to_load_from_cache(recipe.repository, "open_clip_model.safetensors")
        if not (recipe and image and isinstance(path, str)):
            return None
        try:
            with safe_open(path, "pt") as file:
                names = (name for name in file.offset_keys() if name.startswith("visual."))
                tensors = {n.removeprefix("visual."): file.get_tensor(n) for n in names}
        except (SafetensorError, OSError):  # the usual way to load will say what is wrong
            return None
        if not image.has_weights(tensors):
            return None
        return cls(identity, _as_modules(tensors, recipe), device, precision)

    @cached_property
    def _model(self) -> Any:
        whole = Encoder(str(self.name), device="cpu")
        if difference := whole.image_identity.difference(self.identity):
            raise PreferError(f"{self.name} no longer has the {difference} that it had")
        return whole._model

    @cached_property
    def image_identity(self) -> ModelIdentity:
        return replace(self.identity, text=None)

    @cached_property
    def _vision(self) -> Any:
        assert self.identity.recipe is not None
        settings, exact = self.identity.recipe.preprocessing, self.precision == "float32"
        tower = own_tower(self._visual, self.device, self.image_dtype)
        return Preprocessor(settings, None, self.device, exact), tower


def _as_modules(tensors: dict[str, Tensor], recipe: Recipe) -> nn.Module:
    visual: Any = nn.Module()
    for name, tensor in tensors.items():
        *owners, leaf = name.split(".")
        module = visual
        for owner in owners:
            if not hasattr(module, owner):
                module.add_module(owner, nn.Module())
            module = getattr(module, owner)
        module.register_buffer(leaf, tensor.float())
        module.eps = recipe.eps  # only norms read it
    (_complete_resnet if hasattr(visual, "attnpool") else _complete_vit)(visual, recipe)
    return visual


def _in_order(numbered: nn.Module) -> nn.Sequential:
    children = dict(numbered.named_children())
    return nn.Sequential(*(children[number] for number in sorted(children, key=int)))


def _complete_vit(visual: Any, recipe: Recipe) -> None:
    visual.transformer.resblocks = _in_order(visual.transformer.resblocks)
    for block in visual.transformer.resblocks:
        block.attn.num_heads = recipe.heads
        block.mlp.gelu = None if recipe.quick_gelu else nn.GELU()
    visual.patch_size = visual.conv1.weight.shape[2:]


def _complete_resnet(visual: Any, recipe: Recipe) -> None:
    """Only the input layer has a stride. Each later stage starts by pooling instead."""
    visual.attnpool.num_heads = recipe.heads
    for conv in visual.modules():
        if hasattr(conv, "weight") and conv.weight.ndim == 4:
            _, conv.in_channels, side, _ = conv.weight.shape
            conv.kernel_size, conv.padding = (side, side), (side // 2, side // 2)
            conv.stride, conv.dilation, conv.groups = (1, 1), (1, 1), 1
    visual.conv1.stride = (2, 2)
    for name in ("layer1", "layer2", "layer3", "layer4"):
        stage: Any = _in_order(getattr(visual, name))
        setattr(visual, name, stage)
        for place, block in enumerate(stage):
            block.avgpool = nn.AvgPool2d(2) if place == 0 and name != "layer1" else nn.Identity()
            block.downsample = _in_order(block.downsample) if hasattr(block, "downsample") else None
