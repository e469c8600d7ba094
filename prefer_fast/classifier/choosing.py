"""The classes that a caller means by names, ids, positions, a mask or a label file."""

from collections.abc import Iterable
from numbers import Integral
from os import PathLike
from typing import Any, TypeAlias

import numpy as np

from prefer_fast.errors import PreferError
from prefer_fast.labels import Vocabulary, quote_some
from prefer_fast.labels.lookup import ClassLookup
from prefer_fast.labels.reading import read_keys
from prefer_fast.labels.vocabulary import quote

Classes: TypeAlias = Iterable[str | int | bool] | Vocabulary | PathLike[str]


def find_classes(vocabulary: Vocabulary, classes: Classes) -> list[int]:
    """Their positions, in the order given. Whatever could mean two classes is refused."""
    if isinstance(classes, PathLike):
        classes = read_keys(classes)
    keys: list[Any]
    if isinstance(classes, Vocabulary):
        if classes.ids and vocabulary.ids:
            return _by_id_and_name(vocabulary, classes.ids, classes.names)
        # An older file may have whole paths as its names.
        is_by_path = vocabulary.parents or not set(classes.paths()).isdisjoint(vocabulary.names)
        keys = classes.paths() if is_by_path else classes.names
    elif isinstance(classes, str):
        raise PreferError(f"give a list of classes, such as [{classes!r}], not one string")
    elif isinstance(classes, Iterable) and getattr(classes, "ndim", 1) == 1:
        keys = classes.tolist() if hasattr(classes, "tolist") else list(classes)
    else:
        raise PreferError(f"give a flat list of classes, not {quote(classes)}")
    if any(isinstance(key, bool | np.bool_) for key in keys):
        return _by_mask(vocabulary, keys)

    lookup = ClassLookup(vocabulary, [key for key in keys if isinstance(key, str)])
    found = [
        _by_number(lookup, int(key)) if isinstance(key, Integral) else lookup.find(str(key))
        for key in keys
    ]
    _refuse_unknown([str(key) for key, positions in zip(keys, found, strict=True) if not positions])
    return list(dict.fromkeys(position for positions in found for position in positions))


def _by_number(lookup: ClassLookup, number: int) -> list[int]:
    with_id = lookup.by_id.get(str(number))
    if not 0 <= number < len(lookup.names):
        return [] if with_id is None else [with_id]
    if with_id is not None and with_id != number:
        raise PreferError(
            f"{number} is the position of {quote(lookup.names[number])} but the id of "
            f"{quote(lookup.names[with_id])}; give an id as text, '{number}', or a name or a mask"
        )
    return [number]


def _by_mask(vocabulary: Vocabulary, flags: list[Any]) -> list[int]:
    if len(flags) != len(vocabulary) or not all(isinstance(f, bool | np.bool_) for f in flags):
        raise PreferError(f"a mask needs True or False for each of the {len(vocabulary):,} classes")
    return [position for position, flag in enumerate(flags) if flag]


def _by_id_and_name(vocabulary: Vocabulary, ids: list[str], names: list[str]) -> list[int]:
    """A file's ids may be only its own row numbers, so each must come with its class's name."""
    lookup = ClassLookup(vocabulary, [])
    _refuse_unknown([id_ for id_ in ids if id_ not in lookup.by_id], "class with the id")
    positions = [lookup.by_id[id_] for id_ in ids]
    for id_, name, position in zip(ids, names, positions, strict=True):
        is_exact = name in (vocabulary.names[position], vocabulary.path(position))
        if not is_exact and position not in lookup.loose(name):
            raise PreferError(
                f"the class with the id {quote(id_)} is {quote(vocabulary.names[position])}, not "
                f"{quote(name)}; give only names, or only ids"
            )
    return positions


def _refuse_unknown(keys: list[str], what: str = "class") -> None:
    if keys:
        raise PreferError(f"the classifier has no {what} {quote_some(keys)}")
