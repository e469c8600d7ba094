"""What a classifier says about a batch of images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from prefer_fast.labels import Vocabulary

_BAD_EMBEDDING = "the embedding is zero or not finite"


@dataclass(frozen=True, eq=False)
class Prediction:
    """The k best classes of each of B images, best first, on the CPU.

    A row that failed has its cause in `errors`, no labels, indices of -1 and NaN numbers.
    """

    indices: Tensor  # int64 [B, k]
    logits: Tensor  # float32 [B, k]
    probabilities: Tensor  # float32 [B, k]
    errors: list[str | None]
    vocabulary: Vocabulary = field(repr=False)

    @classmethod
    def of(
        cls, scores: Sequence[Tensor], errors: Sequence[str | None] | None, vocabulary: Vocabulary
    ) -> "Prediction":
        """From a head's indices, logits and probabilities, and why any image was not embedded."""
        indices, logits, probabilities = (part.cpu() for part in scores[:3])
        causes = list(errors or [None] * len(indices))
        failed = logits[:, 0].isnan().nonzero().squeeze(1)
        for row in failed.tolist():
            causes[row] = causes[row] or _BAD_EMBEDDING
        if len(failed):
            indices[failed], logits[failed], probabilities[failed] = -1, torch.nan, torch.nan
        return cls(indices, logits, probabilities, causes, vocabulary)

    def __len__(self) -> int:
        return len(self.errors)

    @cached_property
    def labels(self) -> list[list[str]]:
        return self._look_up(self.vocabulary.names)

    @cached_property
    def ids(self) -> list[list[str]] | None:
        """None where the labels came without ids; `indices` then tells repeated names apart."""
        return None if self.vocabulary.ids is None else self._look_up(self.vocabulary.ids)

    def _look_up(self, texts: list[str]) -> list[list[str]]:
        return [[texts[index] for index in row if index >= 0] for row in self.indices.tolist()]
