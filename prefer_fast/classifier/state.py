"""What a classifier holds, and edits to its classes that leave the others bit for bit."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from prefer_fast.choices import Backend
from prefer_fast.classifier.head import Head
from prefer_fast.encoders import ModelIdentity
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary
from prefer_fast.ops import PackedWeights, Rule


@dataclass(frozen=True)
class Contents:
    """Everything that a classifier is, on the CPU."""

    vocabulary: Vocabulary
    model: ModelIdentity
    rule: Rule
    templates: list[str] | None  # None where each class had its own sentences
    weights: PackedWeights  # [C, F], the mask folded in and the centre taken out
    counts: Tensor  # int16 [C]: channels kept
    centre: Tensor  # float32 [F]

    def head(self, backend: Backend, classes: slice = slice(None)) -> Head:
        """A module on the CPU that scores these classes. It may share memory with `weights`."""
        weights = self.weights.rows(classes)
        return Head(weights, self.centre, self.model.scale, self.model.bias, backend)


def take(contents: Contents, positions: list[int]) -> Contents:
    if not positions:
        raise PreferError("that would leave no labels")
    names, ids = contents.vocabulary.names, contents.vocabulary.ids
    vocabulary = Vocabulary([names[at] for at in positions], ids and [ids[at] for at in positions])
    rows = torch.tensor(positions, device="cpu")
    weights, counts = contents.weights.rows(rows), contents.counts[rows]
    return replace(contents, vocabulary=vocabulary, weights=weights, counts=counts)


def joined_vocabulary(old: Vocabulary, new: Vocabulary) -> Vocabulary:
    if old.ids and new.ids:
        return Vocabulary(old.names + new.names, old.ids + new.ids)
    if old.ids or new.ids:
        raise PreferError("either the classifier and the new labels both have ids, or neither does")
    return Vocabulary(old.names + new.names)


def join(old: Contents, new: Contents, vocabulary: Vocabulary) -> Contents:
    weights = PackedWeights.cat([old.weights, new.weights])
    counts = torch.cat([old.counts, new.counts])
    return replace(old, vocabulary=vocabulary, weights=weights, counts=counts)
