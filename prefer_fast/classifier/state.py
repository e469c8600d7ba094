"""What a classifier holds, and edits to its classes that leave the others bit for bit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from os import PathLike
from typing import TypeAlias

import torch
from torch import Tensor

from prefer_fast.choices import Backend
from prefer_fast.classifier.head import Head
from prefer_fast.encoders import ModelIdentity
from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary, quote_some, read_labels
from prefer_fast.ops import PackedWeights, Rule

Classes: TypeAlias = Iterable[str | int] | Vocabulary | PathLike[str]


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


def find_classes(vocabulary: Vocabulary, classes: Classes) -> list[int]:
    """The positions of classes given by name, id or position, in the order given."""
    if isinstance(classes, PathLike):
        classes = read_labels(classes)
    if isinstance(classes, str):
        raise PreferError(f"give a list of classes, such as [{classes!r}], not one string")
    by_id = {id_: [position] for position, id_ in enumerate(vocabulary.ids or [])}
    by_name: dict[str, list[int]] = {}
    for position, name in enumerate(vocabulary.names):
        by_name.setdefault(name, []).append(position)
    if isinstance(classes, Vocabulary) and classes.ids and by_id:
        classes, by_name = classes.ids, {}
    elif isinstance(classes, Vocabulary):
        classes = classes.names

    positions, unknown = [], []
    for key in classes.tolist() if isinstance(classes, torch.Tensor) else classes:
        if isinstance(key, Integral):
            found = [int(key)] if 0 <= int(key) < len(vocabulary) else None
        elif key in by_id and key in by_name and by_id[key][0] not in by_name[key]:
            raise PreferError(f"{key!r} is one class's id and another's name; give a position")
        else:
            found = by_id.get(str(key)) or by_name.get(str(key))
        positions += found or []
        if not found:
            unknown.append(str(key))
    if unknown:
        raise PreferError(f"the classifier has no class {quote_some(unknown)}")
    return list(dict.fromkeys(positions))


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
