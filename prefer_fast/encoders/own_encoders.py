"""Any other image-text model, behind two methods."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
import torch.nn.functional as nnf
from PIL import Image
from torch import Tensor

from prefer_fast.encoders.encoder import Encoder
from prefer_fast.encoders.identity import ModelIdentity
from prefer_fast.errors import PreferError
from prefer_fast.images import load_image
from prefer_fast.ops.inputs import Array, as_floats, as_scale, check_extent
from prefer_fast.prompts.templates import fill_templates
from prefer_fast.runtime.tensor_file import content_hash

_TEXTS_AT_ONCE = 256
_PROBE_TEXT = "a pencil sketch of two quokkas on a red bicycle"


@runtime_checkable
class EncoderProtocol(Protocol):
    """Embeddings may have any length. The object may also have a `scale`, which multiplies cosines
    into logits and is 100 by default, and a `bias` if its probabilities are sigmoids."""

    def embed_texts(self, texts: list[str]) -> Array:
        """[N, F], for N strings."""

    def embed_images(self, images: list[Image.Image]) -> Array:
        """[N, F], for N upright RGB pictures at their full size."""


class OwnEncoder(Encoder):
    """Its weights are out of sight, so it is known by what it makes of one picture and one text."""

    reads_only_english = False
    image_projection = None

    def __init__(self, model: EncoderProtocol, device: torch.device) -> None:
        self._model, self.device, self.precision, self.name = model, device, "auto", None
        fractal = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 40)
        bands = fractal, Image.linear_gradient("L"), Image.radial_gradient("L")
        probe = _checked(model.embed_images, [Image.merge("RGB", bands)], None)[0]
        scale, bias = as_scale(getattr(model, "scale", 100.0)), getattr(model, "bias", None)
        bias = None if bias is None else float(bias)
        self.identity = ModelIdentity(None, len(probe), scale, bias, [], probes=[probe.tolist()])

    @cached_property
    def image_identity(self) -> ModelIdentity:
        return self.identity

    @cached_property
    def full_identity(self) -> ModelIdentity:
        probe = self.embed_texts(_PROBE_TEXT)[0].tolist()
        return replace(self.identity, probes=[*(self.identity.probes or []), probe])

    @cached_property
    def digest(self) -> str:
        return content_hash(self.full_identity.probes)

    @cached_property
    def text(self) -> Any:
        return _TextTower(self._embedding_with(self._model.embed_texts))

    @cached_property
    def _vision(self) -> Any:
        return _WholePictures(), self._embedding_with(self._model.embed_images)

    def _embedding_with(self, method: Callable[[Any], Array]) -> Callable[[list[Any]], Tensor]:
        return lambda inputs: _checked(method, inputs, self.identity.channels).to(self.device)


def _checked(method: Callable[[Any], Array], inputs: list[Any], channels: int | None) -> Tensor:
    name = f"the result of {getattr(method, '__name__', 'the encoder')}"
    with torch.no_grad():
        embeddings = as_floats(name, method(inputs), "NF")
    check_extent(name, *embeddings.shape)
    if embeddings.shape != (expected := (len(inputs), channels or embeddings.shape[1])):
        raise PreferError(f"{name} must have shape {list(expected)}; got {list(embeddings.shape)}")
    return nnf.normalize(embeddings.float(), dim=1)


class _Texts(NamedTuple):
    texts: list[str]
    cut: int = 0


class _TextTower:
    def __init__(self, embed: Callable[[list[str]], Tensor]) -> None:
        self.embed = embed

    def tokenize_texts(self, texts: Sequence[str]) -> _Texts:
        return _Texts(list(texts))

    def tokenize_templates(self, names: Sequence[str], templates: Sequence[str]) -> _Texts:
        return _Texts(fill_templates(names, templates))

    def __call__(self, tokens: _Texts) -> Tensor:
        starts = range(0, len(tokens.texts), _TEXTS_AT_ONCE)
        return torch.cat([self.embed(tokens.texts[at : at + _TEXTS_AT_ONCE]) for at in starts])


class _WholePictures:
    def crop(self, source: Any) -> Image.Image | str:
        try:
            return load_image(source)
        except PreferError as error:
            return str(error)

    def batch(self, pictures: list[Image.Image]) -> list[Image.Image]:
        return pictures
