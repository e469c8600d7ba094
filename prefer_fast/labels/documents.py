"""Labels from JSON and YAML, in the shapes that data sets and model configurations use."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.labels import columns
from prefer_fast.labels.columns import NO_CHOICE, Choice
from prefer_fast.labels.vocabulary import Vocabulary, quote

# Keys under which a larger document keeps its labels, the most telling first.
_WRAPPERS = (
    "id2label",
    "label2id",
    "categories",
    "classes",
    "class_names",
    "classnames",
    "label_names",
    "labels",
    "names",
)
_CHILDREN = "children"


def load_json(text: str, first_line: int = 1) -> Any:
    """JSON with each object as a tuple of pairs, as a dict would lose a repeated name."""
    try:
        return json.loads(text, object_pairs_hook=tuple, parse_float=str)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise PreferError(
            f"not valid JSON at line {line}, column {error.colno}: {error.msg}"
        ) from error
    except (RecursionError, ValueError) as error:
        raise PreferError("the JSON is nested too deeply, or holds a huge number") from error


def load_yaml(text: str) -> Any:
    """As `load_json`. Every value stays text, so that a class called `no` or `007` survives."""
    import yaml

    seen = set()

    def plain(node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if node in seen:  # aliases can nest into more entries than memory holds
            raise PreferError("the YAML repeats a list or a mapping by an alias; write it out")
        seen.add(node)
        if isinstance(node, yaml.SequenceNode):
            return list(map(plain, node.value))
        return tuple((str(key.value), plain(value)) for key, value in node.value)

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return [] if root is None else plain(root)
    except (yaml.YAMLError, RecursionError) as error:
        raise PreferError(f"not valid YAML: {' '.join(str(error).split()):.200}") from error


def parse_document(document: Any, choice: Choice) -> Vocabulary:
    """The labels in what `load_json` returned."""
    if not isinstance(document, list | tuple):
        raise PreferError("it must be a list or an object of labels")
    if not document:
        raise PreferError("there are no labels")
    if isinstance(document, list):
        return _from_list(document, choice)
    return _from_object(document, choice)


def in_index_order(names: list[str], ids: list[str]) -> Vocabulary:
    """Ids that are the indices 0 to n-1 fix the order: writers sort keys as "1", "10", "2"."""
    if columns.are_integers(ids):
        indices = list(map(int, ids))
        order = sorted(range(len(ids)), key=indices.__getitem__)
        if all(indices[at] == index for index, at in enumerate(order)):
            names, ids = [names[at] for at in order], [ids[at] for at in order]
    return Vocabulary(names, ids)


def refuse_choice(choice: Choice) -> None:
    if choice != NO_CHOICE:
        raise PreferError("it has no columns to choose from")


def _from_list(items: list[Any], choice: Choice) -> Vocabulary:
    if all(isinstance(item, tuple) for item in items):
        return Vocabulary(*_fields(list(_leaves(items)), choice))
    if all(isinstance(item, list) and len(item) == 2 for item in items):
        keyed = (columns.look_like_ids(_texts(item[at] for item in items)) for at in (0, 1))
        if choice != NO_CHOICE or any(keyed):
            return Vocabulary(*_pairs(items, choice))
    refuse_choice(choice)
    if all(isinstance(item, list) and item for item in items) and not any(
        type(item[0]) is int for item in items
    ):  # each class's synonyms, joined as ImageNet's lines are
        return Vocabulary([", ".join(_texts(item)) for item in items])
    return Vocabulary(_texts(items))


def _leaves(nodes: list[Any]) -> Iterator[Any]:
    """The objects of a tree that have no children. In a flat list, that is all of them."""
    waiting = nodes[::-1]
    while waiting:
        if not isinstance(node := waiting.pop(), tuple):
            raise PreferError(f"each of a class's {_CHILDREN} must be an object; got {quote(node)}")
        children = dict(node).get(_CHILDREN)
        if children and isinstance(children, list):
            waiting += reversed(children)
        else:
            yield node


def _from_object(pairs: tuple[tuple[str, Any], ...], choice: Choice) -> Vocabulary:
    keys, values = [key.strip(columns.SPACES) for key, _ in pairs], [value for _, value in pairs]
    nested = {key: value for key, value in pairs if isinstance(value, list | tuple)}
    if _CHILDREN in nested:
        return _from_list([pairs], choice)
    for wrapper in _WRAPPERS:
        if wrapper in nested:
            return parse_document(nested[wrapper], choice)
    if len(nested) == len(pairs) == 1 and not columns.look_like_ids(keys):
        return parse_document(values[0], choice)
    if all(isinstance(value, tuple) for value in values):
        names, ids = _fields(values, choice)
        return in_index_order(names, ids if ids and choice.id else keys)
    refuse_choice(choice)
    if columns.are_integers(keys) and all(isinstance(v, list) and len(v) == 2 for v in values):
        # ImageNet's class index: the keys give the order, and each value an id and a name.
        return Vocabulary(
            *_pairs([v for _, v in sorted(pairs, key=lambda pair: int(pair[0]))], choice)
        )

    texts = _texts(values)
    values_are_indices = all(isinstance(value, int) for value in values) or (
        columns.are_integers(texts) and not columns.look_like_ids(keys)
    )
    if not values_are_indices and columns.look_like_ids(texts):  # name to id
        values_are_indices = not any(columns.look_like_ids([key]) for key in keys)
    strays = [key for key in keys if not key.isdecimal()]
    if not values_are_indices and 0 < 2 * len(strays) < len(keys):
        raise PreferError(f"the key {quote(strays[0])} is not a number like the others")
    return in_index_order(keys, texts) if values_are_indices else in_index_order(texts, keys)


def _fields(objects: list[Any], choice: Choice) -> tuple[list[str], list[str] | None]:
    """Names and ids from objects, whose keys serve as a table's headings."""
    rows = list(map(dict, objects))
    sample = rows[: columns.SAMPLE_ROWS]
    headings = list(dict.fromkeys(key for row in sample for key in row))[: limits.MAX_LABEL_COLUMNS]
    table = [
        [str(value) if isinstance(value := row.get(key), str | int) else "" for row in sample]
        for key in headings
    ]
    name_at, id_at = columns.pick_by_heading(headings, table, choice)
    names = _texts(row.get(headings[name_at]) for row in rows)
    return names, None if id_at is None else _texts(row.get(headings[id_at]) for row in rows)


def _pairs(pairs: list[Any], choice: Choice) -> tuple[list[str], list[str] | None]:
    table = [_texts(pair[at] for pair in pairs) for at in (0, 1)]
    name_at, id_at = columns.pick_by_content(table, choice)
    return table[name_at], None if id_at is None else table[id_at]


def _texts(values: Iterable[Any]) -> list[str]:
    texts = []
    for number, value in enumerate(values, 1):
        if type(value) not in (str, int):
            found = "missing or null" if value is None else quote(value)
            raise PreferError(f"entry {number:,} should give one name or id, but is {found}")
        texts.append(str(value).strip(columns.SPACES))
    return texts
