"""What a label can have beside its name and id: a prompt, synonyms and a place in a tree."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from prefer_fast.errors import PreferError
from prefer_fast.labels import columns
from prefer_fast.labels.vocabulary import (
    PATH_MARK,
    Ancestor,
    Lineage,
    Vocabulary,
    as_lineage,
    check_depth,
    log,
    quote,
)

_PATH = re.compile(r" > (?![-+$€£.]?\d)")  # `age > 65` is no path
_TIGHT_PATH = re.compile(r"\w ?> ?[^\W\d]")  # `Shoes>Boots`, if most labels are like it
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_NO_PARENT_IDS = {"0", "-1", "null", "none", "nan", "n/a", "\\n"}  # what databases write at the top


def with_structure(
    names: list[str], ids: list[str] | None, extras: Mapping[str, Sequence[Any]]
) -> Vocabulary:
    """`extras` has a value for each class under some keys of `columns.EXTRA_HEADINGS`."""
    flat = Vocabulary(names, ids)
    if not extras:
        return flat
    parents: Sequence[Any] | None = None
    if any(extras.get("parent_id", ())):
        parents = _by_id(flat, _as_parents(flat, extras["parent_id"]))
    elif "parent" in extras:
        parents = _from_parent_column(flat, extras["parent"])
    prompts = _as_texts(extras["prompt"]) if "prompt" in extras else None
    synonyms = _split_synonyms(extras["synonyms"]) if "synonyms" in extras else None
    return Vocabulary(names, ids, prompts, synonyms, parents)


def split_paths(vocabulary: Vocabulary) -> Vocabulary:
    """Names such as `Apparel > Shoes > Boots` become a name under its parents."""
    names, text = vocabulary.names, "\n".join(vocabulary.names)
    if vocabulary.parents or ">" not in text:
        return vocabulary
    if not _PATH.search(text) and 2 * sum(map(bool, map(_TIGHT_PATH.search, names))) <= len(names):
        return vocabulary
    parents, _, leaves = zip(*(name.rpartition(">") for name in names), strict=True)
    others = vocabulary.ids, vocabulary.prompts, vocabulary.synonyms
    return Vocabulary(list(map(str.strip, leaves)), *others, parents)


def _as_texts(values: Sequence[Any]) -> list[str]:
    if odd := [value for value in values if value is not None and type(value) not in (str, int)]:
        raise PreferError(f"a prompt or a parent's id must be text; got {quote(odd[0])}")
    return ["" if value is None else str(value).strip(columns.SPACES) for value in values]


def _as_parents(flat: Vocabulary, cells: Sequence[Any]) -> list[str]:
    """pandas writes 7 as 7.0 in a column that has gaps."""
    ids = set(flat.ids or ())
    return [
        text if text in ids or not _WHOLE_FLOAT.fullmatch(text) else text[:-2]
        for text in _as_texts(cells)
    ]


def _split_synonyms(cells: Sequence[Any]) -> list[Any]:
    """One separator serves the whole column. It is a comma only where nothing else is used."""
    text = "".join(cell for cell in cells if isinstance(cell, str))
    mark = next((mark for mark in "|;" if mark in text), ",")
    return [
        list(filter(None, map(str.strip, cell.split(mark)))) if isinstance(cell, str) else cell
        for cell in cells
    ]


def _from_parent_column(flat: Vocabulary, cells: Sequence[Any]) -> Sequence[Any]:
    """The column holds whole lineages, or else each class's parent by id or by name."""
    if any(isinstance(cell, list | tuple) or ">" in str(cell) for cell in cells):
        return cells
    parents = _as_parents(flat, cells)
    given = set(parents) - {""}
    if flat.ids and not given.isdisjoint(set(flat.ids) - set(flat.names)):
        return _by_id(flat, parents)
    if given and columns.are_codes(list(given)) and given.isdisjoint(flat.names):
        return _by_id(flat, parents)
    return _by_name(flat, parents)


def _by_id(flat: Vocabulary, parents: list[str]) -> list[Lineage]:
    if not flat.ids:
        log.warning("the parents are not used: they are given by id, and the classes have none")
        return [()] * len(flat)
    rows = {id_: row for row, id_ in enumerate(flat.ids)}
    for name, parent in zip(flat.names, parents, strict=True):
        if parent and parent not in rows and parent.lower() not in _NO_PARENT_IDS:
            raise PreferError(f"{quote(name)} has the unknown parent {quote(parent)}")
    return _lineages(flat, [rows.get(parent, "") for parent in parents])


def _by_name(flat: Vocabulary, parents: list[str]) -> list[Lineage]:
    """A parent that is a class too continues the lineage; any other is at the top."""
    given = set(parents)
    rows: dict[str, int] = {}
    for row, (name, parent) in enumerate(zip(flat.names, parents, strict=True)):
        # A class may be named after its category, as COCO's `person` is.
        if name in given and name != parent and parents[rows.setdefault(name, row)] != parent:
            raise PreferError(
                f"several classes are called {quote(name)}, so it is unclear which is the parent; "
                "give parents as whole paths, such as A > B, or by id"
            )
    return _lineages(flat, [rows.get(parent, parent) for parent in parents])


def _lineages(flat: Vocabulary, parents: list[int | str]) -> list[Lineage]:
    """From each class's parent: a class's position, or a name that is no class."""
    ending_in: dict[int | str, Lineage] = {}
    for parent in dict.fromkeys(parents):
        climbed: list[int] = []
        while isinstance(parent, int) and parent not in ending_in:
            if parent in climbed:
                loop = [flat.names[row] for row in [*climbed[climbed.index(parent) :], parent]]
                raise PreferError(f"the parents form a cycle: {PATH_MARK.join(loop[::-1]):.200}")
            climbed.append(parent)
            check_depth(len(climbed), flat.names[climbed[0]])
            parent = parents[parent]
        if parent not in ending_in:
            ending_in[parent] = as_lineage(parent)
        lineage = ending_in[parent]
        for row in reversed(climbed):
            lineage += (Ancestor(flat.names[row], flat.ids[row] if flat.ids else None),)
            check_depth(len(lineage), flat.names[row])
            ending_in[row] = lineage
    return list(map(ending_in.__getitem__, parents))
