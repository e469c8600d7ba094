"""transformers' CLIPModel and SiglipModel, in the shape of an open_clip model.

A standard CLIP becomes a real one, and so gets the fast towers and the identity of the same
weights under an open_clip name. Any other runs its own modules.
"""

import logging
import re
from contextlib import suppress
from typing import Any

import numpy as np
import open_clip
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from prefer_fast.encoders.geometry import Geometry
from prefer_fast.encoders.loading import SkipRandomInit
from prefer_fast.errors import PreferError, first_line

log = logging.getLogger("prefer_fast")

_PROCESSORS = {"clip": "CLIPImageProcessor", "siglip": "SiglipImageProcessor"}
_RENAMINGS = {
    r"^text_model\.embeddings\.|^text_model\.": "",
    r"^vision_model\.embeddings\.|^vision_model\.": "visual.",
    r"position_embedding\.weight": "positional_embedding",
    r"encoder\.layers": "transformer.resblocks",
    r"patch_embedding": "conv1",
    r"pre_layrnorm": "ln_pre",
    r"post_layernorm": "ln_post",
    r"final_layer_norm": "ln_final",
    r"layer_norm(\d)": r"ln_\1",
    r"self_attn": "attn",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
}


def load_pretrained(source: str) -> nn.Module:
    """From a folder or a repository. It runs none of their code."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    _check_type(config)
    model, report = transformers.AutoModel.from_pretrained(
        source,
        config=config,
        dtype=torch.float32,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise PreferError(f"its weights lack {missing[0]} and {len(missing) - 1} more")
    return adapted(model)


def adapted(model: Any, processor: Any = None) -> nn.Module:
    """It may share `model`'s weights. The `processor` is by default the one saved with them."""
    _check_type(model.config)
    kind, source = model.config.model_type, model.config.name_or_path
    images = getattr(processor, "image_processor", processor)
    if images is None and source:
        with suppress(OSError):
            images = transformers.AutoImageProcessor.from_pretrained(
                source, trust_remote_code=False
            )
    if images is None:
        log.warning("the model has no image processor beside it, so it gets %s's usual one", kind)
        side = model.config.vision_config.image_size
        square = {"height": side, "width": side}
        sizes = (
            {"size": {"shortest_edge": side}, "crop_size": square}
            if kind == "clip"
            else {"size": square}
        )
        images = getattr(transformers, _PROCESSORS[kind])(**sizes)
    tokenizer = getattr(processor, "tokenizer", None)
    result: Any = _as_open_clip(model) if _is_standard(model.config) else _OwnModules(model)
    if isinstance(result, _OwnModules):
        result.tokenizer = Tokenizer(tokenizer or source, model.config.text_config)
    result.visual.preprocess_cfg, result.visual.geometry = _preprocessing(images, model.config)
    return result.eval().requires_grad_(False)


def _check_type(config: Any) -> None:
    if config.model_type not in _PROCESSORS:
        raise PreferError(
            f"its type is {config.model_type}, and only whole clip and siglip models are read; "
            "another can be passed as an object with embed_texts and embed_images"
        )


def _is_standard(config: Any) -> bool:
    text, vision = config.text_config, config.vision_config
    return (
        config.model_type == "clip"
        and text.hidden_act == vision.hidden_act in ("quick_gelu", "gelu")
        and text.layer_norm_eps == vision.layer_norm_eps == 1e-5
        and (text.vocab_size, text.eos_token_id) in ((49408, 49407), (49408, 2))
    )


def _as_open_clip(model: Any) -> nn.Module:
    text, vision = model.config.text_config, model.config.vision_config

    def tower(config: Any) -> dict[str, Any]:
        # open_clip rounds the product down.
        ratio = (config.intermediate_size + 0.5) / config.hidden_size
        return {"layers": config.num_hidden_layers, "width": config.hidden_size, "mlp_ratio": ratio}

    image_sizes = {
        "image_size": vision.image_size,
        "patch_size": vision.patch_size,
        "head_width": vision.hidden_size // vision.num_attention_heads,
    }
    text_sizes = {"context_length": text.max_position_embeddings, "heads": text.num_attention_heads}
    with SkipRandomInit():
        clip = open_clip.CLIP(
            model.config.projection_dim,
            tower(vision) | image_sizes,
            tower(text) | text_sizes,
            quick_gelu=text.hidden_act == "quick_gelu",
        )
    weights = {_renamed(name): tensor for name, tensor in model.state_dict().items()}
    weights["visual.proj"] = weights.pop("visual_projection.weight").T.contiguous()
    weights["text_projection"] = weights.pop("text_projection.weight").T.contiguous()
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if set(weights) != set(clip.state_dict()):
        raise PreferError("the model has layers that CLIP lacks; merge any adapters into it first")
    clip.load_state_dict(weights, assign=True)
    return clip


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


class _Tower(nn.Module):
    def __init__(self, body: nn.Module, projection: nn.Module | None) -> None:
        super().__init__()
        self.body, self.projection = body, projection or nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.projection(self.body(inputs).pooler_output)


class _OwnModules(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config
        self.visual: Any = _Tower(model.vision_model, getattr(model, "visual_projection", None))
        self.text: Any = _Tower(model.text_model, getattr(model, "text_projection", None))
        self.visual.image_size = config.vision_config.image_size
        self.text.vocab_size = config.text_config.vocab_size
        self.logit_scale, self.logit_bias = model.logit_scale, getattr(model, "logit_bias", None)
        is_clip = config.model_type == "clip"
        self.embed_dim = config.projection_dim if is_clip else config.vision_config.hidden_size
        self.tokenizer: Tokenizer | None = None

    def encode_image(self, pixels: Tensor) -> Tensor:
        return self.visual(pixels)

    def encode_text(self, ids: Tensor) -> Tensor:
        return self.text(ids)


class Tokenizer:
    """Called as open_clip's are. One that is given by its source loads on first use."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer, self._config = tokenizer, config

    def _loaded(self) -> Any:
        if isinstance(source := self._tokenizer, str):
            loaded: Any
            try:
                loaded = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            except ImportError as error:
                raise PreferError(
                    f"the tokenizer needs another package: {first_line(error)}"
                ) from error
            except (OSError, TypeError, ValueError):
                loaded = ()
            # Without its files, transformers can make a tokenizer of only the special tokens.
            if len(loaded) < self._config.vocab_size / 2:
                raise PreferError(
                    "the model has no tokenizer beside it; save its processor in the same folder, "
                    "or pass Encoder(model, processor=...)"
                )
            self._tokenizer = loaded
        return self._tokenizer

    @property
    def eot_token_id(self) -> int:
        return self._loaded().eos_token_id

    def __call__(self, texts: list[str]) -> Tensor:
        length = self._config.max_position_embeddings
        return self._loaded()(
            texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )["input_ids"]


def _preprocessing(processor: Any, config: Any) -> tuple[dict[str, Any], Geometry]:
    side, size = config.vision_config.image_size, processor.size
    geometry = Geometry(
        size.get("shortest_edge"),
        (size.get("width") or 0, size.get("height") or 0),
        int(processor.resample),
        side,
        rounds_down=True,
    )
    crops = getattr(processor, "do_center_crop", False)
    result = (
        (processor.crop_size["width"], processor.crop_size["height"]) if crops else geometry.size
    )
    if not processor.do_resize or result != (side, side) or size.get("longest_edge"):
        raise PreferError(f"its image processor does not resize and crop to {side}×{side}")
    levels = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    settings = {
        "mean": (np.array(mean) / round(levels, 9)).tolist(),
        "std": (np.array(std) / round(levels, 9)).tolist(),
        "interpolation": "bilinear"
        if geometry.resample == Image.Resampling.BILINEAR
        else "bicubic",
        "resize_mode": "shortest" if geometry.shortest_edge else "squash",
    }
    return settings, geometry
