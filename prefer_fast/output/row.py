"""One image's result, and which parts all of a run's results have."""

from dataclasses import dataclass, field
from typing import NamedTuple

NO_LABEL = "(no label)"
SINGULARS = {"labels": "label", "ids": "id", "probabilities": "probability", "scores": "score"}


@dataclass(slots=True)
class Row:
    """The best labels first. An image that failed has an `error` and no labels.

    `shard` and `key` say where in an archive or a table the image was.
    """

    path: str | None
    labels: list[str]
    ids: list[str] | None
    probabilities: list[float]
    error: str | None = None
    scores: list[float] | None = None
    shard: str | None = None
    key: str | int | None = None
    thumbnail: str | None = field(default=None, repr=False)  # of an image that is no file

    def place(self) -> str:
        """The path for a person to read, with any key that it does not already show."""
        path, key = self.path or "", "" if self.key is None else str(self.key)
        return path if not key or f"#{key}" in path else f"{path} [{key}]"

    def captions(self, with_scores: bool) -> list[str]:
        """The labels for a person to read, each with its id where there are ids."""
        captions = self.labels
        if self.ids:
            captions = [f"{text} [{id_}]" for text, id_ in zip(captions, self.ids, strict=True)]
        if with_scores and self.scores:
            captions = [f"{text} ({s:.3f})" for text, s in zip(captions, self.scores, strict=True)]
        return captions


class Columns(NamedTuple):
    top_k: int
    ids: bool = False
    scores: bool = False
    key_type: type[str] | type[int] | None = None  # None where no row has a shard

    @property
    def of_image(self) -> list[str]:
        return ["path", "shard", "key"] if self.key_type else ["path"]

    @property
    def of_labels(self) -> list[str]:
        """The fields of a row that have an entry for each label."""
        return ["labels", *["ids"] * self.ids, "probabilities", *["scores"] * self.scores]
