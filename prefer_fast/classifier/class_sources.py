"""Where a build's class embeddings come from, a chunk of classes at a time."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from prefer_fast.encoders import Encoder, ModelIdentity
from prefer_fast.encoders.class_prompts import ClassPrompts, EmbeddedChunk, Group, class_chunks
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary
from prefer_fast.labels.vocabulary import quote
from prefer_fast.ops.inputs import Array, as_floats, as_scale, as_tensor, check_extent
from prefer_fast.runtime.tensor_file import checksum


class ClassSource(Protocol):
    vocabulary: Vocabulary
    templates: list[str] | None  # what later labels are put through; None if there are none
    encoder: Encoder | None
    model: ModelIdentity
    device: torch.device
    chunks: list[range]

    def embed(self, chunks: Sequence[range]) -> Iterator[EmbeddedChunk]: ...

    def inputs(self, chunk: range) -> object:
        """All that a chunk's embeddings depend on, as JSON holds it."""


class EncodedPrompts:
    def __init__(self, class_prompts: ClassPrompts, encoder: Encoder) -> None:
        self.vocabulary, self.templates = class_prompts.vocabulary, class_prompts.templates
        self.encoder: Encoder | None = encoder
        self.model, self.device = encoder.full_identity, encoder.device
        self.chunks = class_prompts.chunks(encoder.device)
        self._prompts, self._encoder = class_prompts, encoder

    def embed(self, chunks: Sequence[range]) -> Iterator[EmbeddedChunk]:
        return self._prompts.embed(self._encoder, chunks)

    def inputs(self, chunk: range) -> object:
        return [self._encoder.digest, repr(self.model.text), self._prompts.content(chunk)]


class GivenEmbeddings:
    """A caller's own embeddings, [C, F] and [C, D, F]. Only a chunk is ever copied."""

    templates: list[str] | None = None

    def __init__(
        self,
        vocabulary: Vocabulary,
        class_embeddings: Array,
        domain_embeddings: Array | None,
        scale: float,
        device: torch.device,
    ) -> None:
        self.vocabulary, self.device = vocabulary, device
        self.encoder: Encoder | None = None
        self._plain = _checked("class_embeddings", class_embeddings, "CF")
        classes, channels = self._plain.shape
        check_extent("class_embeddings", classes, channels)
        if classes != len(vocabulary):
            raise PreferError(
                f"there are {len(vocabulary):,} labels, but class_embeddings has shape "
                f"{[classes, channels]}, and needs a row for each"
            )
        self._domains = self._plain[:, None]  # a lone text is its own domain
        if domain_embeddings is not None:
            self._domains = _checked("domain_embeddings", domain_embeddings, "CDF")
        if (shape := self._domains.shape)[::2] != (classes, channels) or not shape[1]:
            raise PreferError(
                f"domain_embeddings must have shape [{classes}, D, {channels}] to match "
                f"class_embeddings; got {list(shape)}"
            )
        self.model = ModelIdentity(None, channels, as_scale(scale), None, [])
        self.chunks = class_chunks(classes, shape[1] + 1, device)

    def embed(self, chunks: Sequence[range]) -> Iterator[EmbeddedChunk]:
        for chunk in chunks:
            plain, domains = (self._unit(given, chunk) for given in (self._plain, self._domains))
            yield EmbeddedChunk([Group(slice(None), plain, domains)], 0)

    def inputs(self, chunk: range) -> object:
        plain, domains = (self._rows(given, chunk).cpu() for given in (self._plain, self._domains))
        return checksum({"plain": plain, "domains": domains}, "")

    def _rows(self, given: Array, chunk: range) -> Tensor:
        return as_tensor("embeddings", given[chunk.start : chunk.stop])

    def _unit(self, given: Array, chunk: range) -> Tensor:
        rows = self._rows(given, chunk).to(self.device, torch.float32)
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        is_good = (lengths.isfinite() & (lengths > 0)).flatten(1).all(1)
        if not is_good.all():
            name = self.vocabulary.names[chunk[int(is_good.int().argmin())]]
            raise PreferError(f"an embedding of {quote(name)} is zero or not finite")
        return rows / lengths


def _checked(name: str, embeddings: Array, axes: str) -> Array:
    """Checks the type on one row, so that a mapped file is not read."""
    is_array = isinstance(embeddings, Array) and embeddings.ndim == len(axes)
    as_floats(name, embeddings[:1] if is_array else embeddings, axes)
    return embeddings
