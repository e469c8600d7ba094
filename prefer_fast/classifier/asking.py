"""What a caller asks about each image, and the head that answers it."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prefer_fast.classifier.head import Head
from prefer_fast.classifier.levels import ConfidentHead, LevelHead
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary
from prefer_fast.labels.taxonomy import Level, Taxonomy
from prefer_fast.ops import TopK, merge_topk
from prefer_fast.ops.inputs import as_count
from prefer_fast.runtime.distributed import World


@dataclass(frozen=True)
class Question:
    """`Classifier.predict` explains the fields."""

    k: int = 5
    level: int | None = None
    confidence: float | None = None
    min_score: float | None = None

    def __post_init__(self) -> None:
        if self.level is not None and self.confidence is not None:
            raise PreferError("give a level or a confidence, not both")
        checked = {
            "k": as_count("k", self.k) if self.confidence is None else 1,
            "level": None if self.level is None else as_count("level", self.level),
            "confidence": _between("confidence", self.confidence, 0, "a probability such as 0.8"),
            "min_score": _between("min_score", self.min_score, -1, "a cosine such as 0.25"),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def check_fits(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.parents and (self.level or self.confidence):
            raise PreferError(
                f"{'a level' if self.level else 'a confidence'} needs labels with parents, and "
                "these are a flat list; add a parent column, or write names as Parent > Child"
            )


def _between(name: str, value: Any, lowest: int, kind: str) -> float | None:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is not None and (not isinstance(value, Real) or not lowest < float(value) < 1):
        raise PreferError(f"{name} must be {kind}, between {lowest} and 1; got {value!r}")
    return None if value is None else float(value)


class SplitHead(nn.Module):
    """One rank's share of the classes. All call it with the same embeddings; rank 0 is answered."""

    def __init__(self, own: Head, first_class: int, world: World) -> None:
        super().__init__()
        self.own, self.first_class, self.world = own, first_class, world

    def forward(self, embeddings: Tensor, k: int = 5) -> TopK:
        own = self.own(embeddings, k)
        own = own._replace(indices=own.indices + self.first_class)
        merged = merge_topk(self.world.collect(TopK(*(part.cpu() for part in own))), k)
        if self.own.bias is None:
            return merged
        return merged._replace(probabilities=torch.sigmoid(merged.logits))


class Answerer(NamedTuple):
    head: nn.Module
    vocabulary: Vocabulary  # what the head's indices point into


def answerer_for(
    question: Question,
    own: Head,
    vocabulary: Vocabulary,
    first_class: int = 0,
    world: World = World(),  # noqa: B008 (it is frozen)
) -> Answerer:
    """`own` scores the classes from `first_class`, and any other ranks score the rest."""
    question.check_fits(vocabulary)
    classes = own if world.size == 1 else SplitHead(own, first_class, world)
    if question.level is None and question.confidence is None:
        return Answerer(classes, vocabulary)
    taxonomy, device = Taxonomy(vocabulary), own.get_buffer("centre").device

    def summing(level: Level) -> LevelHead:
        groups = level.group_of_class[first_class : first_class + own.shape[0]]
        return LevelHead(own, torch.from_numpy(groups), len(level.nodes), world).to(device)

    if question.confidence is not None:
        head = ConfidentHead(classes, summing(taxonomy.families[0]), taxonomy, question.confidence)
        return Answerer(head.to(device), taxonomy.nodes)
    assert question.level is not None
    level = taxonomy.level(question.level)
    return Answerer(summing(level), taxonomy.nodes.take(level.nodes.tolist()))
