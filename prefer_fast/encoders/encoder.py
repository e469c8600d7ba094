"""One model's two towers on one device."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as nnf
from torch import Tensor

from prefer_fast.choices import DEFAULT_MODEL, Precision, check_choice
from prefer_fast.encoders.identity import ModelIdentity, TowerIdentity
from prefer_fast.encoders.precision import own_precision, tower_dtypes
from prefer_fast.errors import PreferError
from prefer_fast.images import as_image_list
from prefer_fast.labels.vocabulary import is_unicode, quote
from prefer_fast.prompts.templates import check_template
from prefer_fast.runtime.devices import DeviceLike, own_cores, resolve_device
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.prefetch import prefetch
from prefer_fast.runtime.tensor_file import checksum

if TYPE_CHECKING:
    from prefer_fast.encoders.pixels import Preprocessor
    from prefer_fast.encoders.text import TextTower

ModelSource: TypeAlias = "PathLike | torch.nn.Module | Encoder"


class ImageBatch(NamedTuple):
    """Unit embeddings, float32 [B, F]. An image that failed has a NaN row and an error."""

    embeddings: Tensor
    errors: list[str | None]


class Encoder:
    """Embeds text and images with an open_clip model, given by name or already loaded.

    Each tower is prepared on first use. The modules that need open_clip are imported then too,
    so that a classifier which only scores embeddings never loads it.
    """

    def __init__(
        self,
        model: PathLike | torch.nn.Module = DEFAULT_MODEL,
        *,
        tokenizer: Any = None,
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
            raise PreferError(f"model must be a name or an open_clip model; got {model!r:.60}")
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

        image = TowerIdentity.of_images(self._model, preprocessing_of(self._model))
        return replace(self.identity, image=image)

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
        return checksum(weights, repr((repr(self._model), preprocessing, settings)))

    @cached_property
    def tokenizer(self) -> Any:
        from prefer_fast.encoders.loading import load_tokenizer, standard_tokenizer

        return self._tokenizer or (
            load_tokenizer(self.name) if self.name else standard_tokenizer(self._model)
        )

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
        from prefer_fast.encoders.pixels import Preprocessor
        from prefer_fast.encoders.vision import image_tower

        tower = image_tower(self._model, self.device, self.image_dtype)
        exact = self.precision == "float32"
        return Preprocessor(self._model, self.device, exact), tower

    def embed_texts(self, texts: str | Iterable[str]) -> Tensor:
        """Unit embeddings, float32 [N, F]. A lone string is one text."""
        return self.text(self.text.tokenize_texts(_as_texts("texts", texts)))

    def embed_templates(self, names: str | Iterable[str], templates: str | Iterable[str]) -> Tensor:
        """Unit embeddings of each name in each template, float32 [C, D, F]."""
        checked = list(map(check_template, _as_texts("templates", templates)))
        embeddings = self.text(self.text.tokenize_templates(_as_texts("names", names), checked))
        return embeddings.unflatten(0, (len(checked), -1)).transpose(0, 1)

    def embed_images(self, sources: Any) -> ImageBatch:
        """All the images at once, in input order. It takes what `Classifier.predict` takes."""
        return next(self.embed_groups([as_image_list(sources)]))

    def groups_of(self, sources: Any) -> list[Any]:
        """Slices of a sequence of images, each a second or so of work for this device."""
        size = 2048 if self.device.type == "cuda" else 32
        return [sources[start : start + size] for start in range(0, len(sources), size)]

    def embed_groups(self, groups: Sequence[Sequence[Any]]) -> Iterator[ImageBatch]:
        """One result for each group of images. Decoding runs ahead, across the groups."""
        preprocessor, _ = self._vision
        on_gpu = self.device.type == "cuda"
        size = 256 if on_gpu else 8
        threads = min(own_cores(), 32) if on_gpu else torch.get_num_threads()
        sources = (source for group in groups for source in group)
        crops = prefetch(preprocessor.crop, sources, threads, ahead=max(2 * size, 2 * threads))
        for group in groups:
            shape = len(group), self.identity.channels
            embeddings = torch.empty(shape, dtype=torch.float32, device=self.device)
            errors: list[str | None] = []
            for start in range(0, len(group), size):
                batch = list(islice(crops, min(size, len(group) - start)))
                errors += [crop if isinstance(crop, str) else None for crop in batch]
                self._embed_crops(batch, out=embeddings[start : start + size])
            yield ImageBatch(embeddings, errors)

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
