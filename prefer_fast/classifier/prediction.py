"""What a classifier says about a batch of images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, overload

import torch
from torch import Tensor

from prefer_fast.encoders import ModelIdentity
from prefer_fast.labels import Vocabulary
from prefer_fast.ops import GroupTopK, TopK
from prefer_fast.output.row import SINGULARS, Row

_BAD_EMBEDDING = "the embedding is zero or not finite"
_TENSORS = ("indices", "logits", "probabilities", "scores")
_SHOWN = 5


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The k best labels of each of B images, best first, on the CPU.

    A place with no label has an index of -1 and NaN numbers. All of a failed image's places are so,
    and `errors` has the cause. Indexing and iterating give each image's `Row`.
    """

    indices: Tensor  # int64 [B, k], into `vocabulary`
    logits: Tensor  # float32 [B, k]
    probabilities: Tensor  # float32 [B, k]
    scores: Tensor  # float32 [B, k]: the cosine of the class, or of a node's best class
    errors: list[str | None]
    paths: list[str | None]  # of the images that came from files
    vocabulary: Vocabulary

    @classmethod
    def of(
        cls,
        top: TopK | GroupTopK,
        vocabulary: Vocabulary,
        model: ModelIdentity,
        min_score: float | None = None,
        errors: Sequence[str | None] | None = None,
        paths: Sequence[str | None] | None = None,
    ) -> "Prediction":
        """From a head's answer, and why any image was not embedded."""
        indices, logits, probabilities = (part.cpu() for part in top[:3])
        peaks = top.peaks.cpu() if isinstance(top, GroupTopK) else logits
        scores = (peaks - model.bias if model.bias else peaks) / model.scale
        numbers = [logits, probabilities, scores]
        causes = list(errors or [None] * len(indices))
        failed = logits.numpy()[:, 0] != logits.numpy()[:, 0]
        dropped = failed[:, None] | (indices.numpy() < 0)
        if min_score is not None:
            dropped |= scores.numpy() < min_score
        if dropped.any():
            for row in failed.nonzero()[0]:
                causes[row] = causes[row] or _BAD_EMBEDDING
            gaps, order = torch.from_numpy(dropped).sort(dim=1, stable=True)
            indices = indices.gather(1, order).masked_fill_(gaps, -1)
            numbers = [part.gather(1, order).masked_fill_(gaps, torch.nan) for part in numbers]
        names = list(paths or [None] * len(indices))
        return cls(indices, numbers[0], numbers[1], numbers[2], causes, names, vocabulary)

    @classmethod
    def cat(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """One classifier's answers to one question, end to end."""
        fields: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts]) for n in _TENSORS}
        for name in ("errors", "paths"):
            fields[name] = list(chain.from_iterable(getattr(part, name) for part in parts))
        return cls(**fields, vocabulary=parts[0].vocabulary)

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

    def __iter__(self) -> Iterator[Row]:
        numbers = zip(self.probabilities.tolist(), self.scores.tolist(), strict=True)
        for at, (probabilities, scores) in enumerate(numbers):
            labels, ids = self.labels[at], self.ids and self.ids[at]
            if len(labels) < len(scores):
                probabilities, scores = probabilities[: len(labels)], scores[: len(labels)]
            yield Row(self.paths[at], labels, ids, probabilities, self.errors[at], scores)  # type: ignore[arg-type]

    @overload
    def __getitem__(self, images: int) -> Row: ...
    @overload
    def __getitem__(self, images: slice) -> "Prediction": ...
    def __getitem__(self, images: int | slice) -> "Row | Prediction":
        rows = range(len(self))[images]
        if isinstance(rows, int):
            return next(iter(self[rows : rows + 1]))
        fields: dict[str, Any] = {n: getattr(self, n)[list(rows)] for n in _TENSORS}
        fields |= {"errors": self.errors[images], "paths": self.paths[images]}
        return Prediction(**fields, vocabulary=self.vocabulary)

    def records(self) -> list[dict[str, Any]]:
        """For `pandas.DataFrame`: one for each label, and one for an image that has none."""
        records = []
        for image, row in enumerate(self):
            for at in range(len(row.labels) or 1):
                record: dict[str, Any] = {"image": image, "path": row.path}
                record["rank"] = at + 1 if row.labels else None
                for field, name in SINGULARS.items():
                    values = getattr(row, field)
                    record[name] = values[at] if values else None
                records.append(record | {"error": row.error})
        return records

    def __repr__(self) -> str:
        lines = [f"Prediction of {len(self):,} image{'s' * (len(self) != 1)}"]
        for image, row in enumerate(self[:_SHOWN]):
            ranked = islice(zip(row.labels, row.probabilities, strict=True), _SHOWN)
            answer = ", ".join(f"{label!r} {share:.1%}" for label, share in ranked) or "no label"
            lines.append(f"  {row.path or image}: {f'error: {row.error}' if row.error else answer}")
        return "\n".join(lines + ["  …"] * (len(self) > _SHOWN))
