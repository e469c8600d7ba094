"""Where a build's class embeddings come from, a chunk of classes at a time."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from prefer_fast.encoders import Encoder, ModelIdentity
from prefer_fast.encoders.class_prompts import ClassPrompts, EmbeddedChunk
from prefer_fast.labels import Vocabulary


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
