"""A saved classifier's ViT, straight from the downloaded checkpoint.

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
from prefer_fast.encoders.vision import vit_tower
from prefer_fast.errors import PreferError


class QuickEncoder(Encoder):
    """It loads the whole model only for texts, or for a job that keeps its steps."""

    def __init__(
        self, identity: ModelIdentity, visual: nn.Module, device: torch.device, precision: Precision
    ) -> None:
        self.identity, self.name, self._visual = identity, identity.name, visual
        self.device, self.precision, self._tokenizer = device, precision, None
        self.text_dtype, self.image_dtype = tower_dtypes(precision, device, plain_vit=True)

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
                tensors = {n.removeprefix("visual."): file.get_tensor(n).float() for n in names}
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
        tower = vit_tower(self._visual, self.device, self.image_dtype)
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
        module.register_buffer(leaf, tensor)
        module.eps = recipe.eps  # only norms read it
    numbered = dict(visual.transformer.resblocks.named_children())
    visual.transformer.resblocks = nn.ModuleList(numbered[n] for n in sorted(numbered, key=int))
    for block in visual.transformer.resblocks:
        block.attn.num_heads = recipe.heads
        block.mlp.gelu = None if recipe.quick_gelu else nn.GELU()
    visual.patch_size = visual.conv1.weight.shape[2:]
    return visual
