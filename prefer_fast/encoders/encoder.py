"""One model's two towers on one device."""

import copy
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as nnf
from torch import Tensor

from prefer_fast.choices import DEFAULT_MODEL, Precision, check_choice
from prefer_fast.encoders.identity import ModelIdentity, Recipe, TowerIdentity
from prefer_fast.encoders.precision import own_precision, tower_dtypes
from prefer_fast.errors import PreferError
from prefer_fast.images import Images, stream_images
from prefer_fast.labels.vocabulary import is_unicode, quote
from prefer_fast.prompts.templates import check_template
from prefer_fast.runtime.devices import DeviceLike, own_cores, resolve_device
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.prefetch import prefetch
from prefer_fast.runtime.tensor_file import checksum

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, ProcessorMixin

    from prefer_fast.encoders.pixels import Preprocessor
    from prefer_fast.encoders.text import TextTower

_END_OF_GROUP = object()


class ImageBatch(NamedTuple):
    """Unit embeddings, float32 [B, F]. An image that failed has a NaN row and an error."""

    embeddings: Tensor
    errors: list[str | None]


class Encoder:
    """Embeds text and images. Each tower is prepared on first use.

    Args:
        model: A name or folder as `--model` takes, an open_clip model, or transformers' `CLIPModel`
            or `SiglipModel`. A loaded model is copied.
        tokenizer: For a loaded open_clip model that does not use CLIP's vocabulary.
        processor: For a loaded transformers model. By default, the one saved with its weights.
        device: By default CUDA where there is one.
        precision: What both towers compute in.
    """

    # What needs open_clip is imported late, so that scoring embeddings never loads it.
    def __init__(
        self,
        model: PathLike | torch.nn.Module = DEFAULT_MODEL,
        *,
        tokenizer: Callable[[list[str]], Tensor] | None = None,
        processor: "ProcessorMixin | BaseImageProcessor | None" = None,
        device: DeviceLike = None,
        precision: Precision = "auto",
    ) -> None:
        self.device = resolve_device(device)
        check_choice("precision", precision, Precision)
        self.precision = precision
        self._tokenizer = tokenizer
        self.name: str | None = None
        if isinstance(model, str | os.PathLike):
            from prefer_fast.encoders.loading import load_model
            from prefer_fast.encoders.naming import exact_name

            self.name = exact_name(model)
            self._model: Any = load_model(self.name)
        elif isinstance(model, torch.nn.Module):
            # A copy, so that the caller's mode, device and later training stay their own.
            self._model = copy.deepcopy(model).float().eval().requires_grad_(False)
        else:
            raise PreferError(f"model must be a name or a loaded model; got {model!r:.60}")
        if hasattr(self._model, "save_pretrained"):
            from prefer_fast.encoders.hugging_face import adapted

            self._model = adapted(self._model, processor)
        elif processor is not None:
            raise PreferError("a processor goes with a model that transformers has loaded")
        if not all(hasattr(self._model, part) for part in ("visual", "encode_text", "logit_scale")):
            raise PreferError(
                f"{self.name or type(model).__name__} is not an image-text CLIP model"
            )
        self.identity = ModelIdentity.of(self._model, self.name, self._model.embed_dim)
        plain_vit = hasattr(self._model.visual, "class_embedding")
        self.text_dtype, self.image_dtype = tower_dtypes(precision, self.device, plain_vit)

    def __getstate__(self) -> dict[str, Any]:
        """For pickle and deepcopy, without the towers, which are made again on first use."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("tokenizer", "text", "_vision")
        }

    @cached_property
    def image_identity(self) -> ModelIdentity:
        """`identity`, with all that image embeddings depend on."""
        from prefer_fast.encoders.pixels import preprocessing_of

        preprocessing = preprocessing_of(self._model)
        if self._geometry and not self._geometry.is_usual:
            preprocessing["geometry"] = repr(self._geometry)
        image = TowerIdentity.of_images(self._model, preprocessing)
        return replace(self.identity, image=image, recipe=self._recipe(preprocessing))

    def _recipe(self, preprocessing: dict[str, Any]) -> Recipe | None:
        from prefer_fast.encoders.naming import repository_of
        from prefer_fast.encoders.vision import has_own_tower

        repository = self.name and not self._geometry and repository_of(self.name)
        if not repository or not has_own_tower(self._model):
            return None
        visual = self._model.visual
        if hasattr(visual, "attnpool"):
            return Recipe(
                repository, visual.attnpool.num_heads, visual.bn1.eps, False, preprocessing
            )
        block = visual.transformer.resblocks[0]
        is_quick = not isinstance(block.mlp.gelu, torch.nn.GELU)
        return Recipe(repository, block.attn.num_heads, block.ln_1.eps, is_quick, preprocessing)

    @property
    def _geometry(self) -> Any:
        """How a transformers model's processor resizes and crops; None for open_clip's."""
        return getattr(self._model.visual, "geometry", None)

    @cached_property
    def full_identity(self) -> ModelIdentity:
        """`image_identity`, with all that text embeddings depend on too."""
        return replace(self.image_identity, text=TowerIdentity.of_text(self._model, self.tokenizer))

    @cached_property
    def digest(self) -> str:
        """A hash of the exact weights and settings, for whatever keeps embeddings between runs."""
        weights = {name: tensor.cpu() for name, tensor in self._model.state_dict().items()}
        preprocessing = getattr(self._model.visual, "preprocess_cfg", None)
        settings = self.precision, self.text_dtype, self.image_dtype, self.device.type
        return checksum(weights, repr((repr(self._model), preprocessing, self._geometry, settings)))

    @cached_property
    def tokenizer(self) -> Any:
        from prefer_fast.encoders.loading import load_tokenizer, standard_tokenizer

        if own := self._tokenizer or getattr(self._model, "tokenizer", None):
            return own
        by_name = self.name if self._geometry is None else None
        return load_tokenizer(by_name) if by_name else standard_tokenizer(self._model)

    @property
    def reads_only_english(self) -> bool:
        """Judged by the vocabulary: multilingual ones have 100,000 tokens or more."""
        tower = getattr(self._model, "text", self._model)
        return 0 < (getattr(tower, "vocab_size", None) or 0) < 60_000

    @property
    def image_projection(self) -> Tensor | None:
        """The image tower's last linear map [width, F], with its norm's gain folded in."""
        visual = self._model.visual
        if isinstance(getattr(visual, "proj", None), Tensor):
            return visual.proj * visual.ln_post.weight[:, None]
        return visual.attnpool.c_proj.weight.T if hasattr(visual, "attnpool") else None

    @cached_property
    def text(self) -> "TextTower":
        from prefer_fast.encoders.text import text_tower

        return text_tower(self._model, self.tokenizer, self.device, self.text_dtype)

    @cached_property
    def _vision(self) -> tuple["Preprocessor", Callable[[Tensor], Tensor]]:
        from prefer_fast.encoders.pixels import Preprocessor, preprocessing_of
        from prefer_fast.encoders.vision import image_tower

        tower = image_tower(self._model, self.device, self.image_dtype)
        settings, exact = preprocessing_of(self._model), self.precision == "float32"
        return Preprocessor(settings, self._geometry, self.device, exact), tower

    def embed_texts(self, texts: str | Iterable[str]) -> Tensor:
        """Unit embeddings, float32 [N, F]. A lone string is one text."""
        return self.text(self.text.tokenize_texts(_as_texts("texts", texts)))

    def embed_templates(self, names: str | Iterable[str], templates: str | Iterable[str]) -> Tensor:
        """Unit embeddings of each name in each template, float32 [C, D, F]."""
        checked = list(map(check_template, _as_texts("templates", templates)))
        embeddings = self.text(self.text.tokenize_templates(_as_texts("names", names), checked))
        return embeddings.unflatten(0, (len(checked), -1)).transpose(0, 1)

    def embed_images(self, sources: Images) -> ImageBatch:
        """All the images at once, in input order. It takes what `Classifier.predict` takes."""
        return next(self.embed_groups([stream_images(sources).sources]))

    @property
    def images_a_step(self) -> int:
        """A second or so of work for this device."""
        return 2048 if self.device.type == "cuda" else 32

    def embed_groups(
        self, groups: Iterable[Iterable[Any]], ahead: int | None = None
    ) -> Iterator[ImageBatch]:
        """One result for each group of images. At most `ahead` images are decoded before need."""
        preprocessor, _ = self._vision
        on_gpu = self.device.type == "cuda"
        size = 256 if on_gpu else 16
        threads = min(own_cores(), 32) if on_gpu else torch.get_num_threads()
        sources = chain.from_iterable(chain(group, [_END_OF_GROUP]) for group in groups)
        crops = prefetch(
            lambda source: source if source is _END_OF_GROUP else preprocessor.crop(source),
            sources,
            threads,
            min(2 * max(size, threads), ahead or sys.maxsize),
        )
        for first in crops:
            group = takewhile(lambda crop: crop is not _END_OF_GROUP, chain([first], crops))
            parts = [
                torch.empty(0, self.identity.channels, dtype=torch.float32, device=self.device)
            ]
            errors: list[str | None] = []
            while batch := list(islice(group, size)):
                errors += [crop if isinstance(crop, str) else None for crop in batch]
                parts.append(parts[0].new_empty(len(batch), self.identity.channels))
                self._embed_crops(batch, out=parts[-1])
            yield ImageBatch(torch.cat(parts), errors)

    def _embed_crops(self, crops: list[Any], out: Tensor) -> None:
        preprocessor, tower = self._vision
        good = [row for row, crop in enumerate(crops) if not isinstance(crop, str)]
        out.fill_(torch.nan)
        if good:
            with own_precision(self.device):
                features = tower(preprocessor.batch([crops[row] for row in good]))
            # A list index would make the host wait for the device.
            rows = slice(None) if len(good) == len(crops) else good
            out[rows] = nnf.normalize(features.float(), dim=1)


def _as_texts(what: str, given: object) -> list[Any]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not texts or not all(isinstance(text, str) and is_unicode(text) for text in texts):
        raise PreferError(f"{what} must be one or more strings; got {quote(given)}")
    return texts
