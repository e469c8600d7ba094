"""Labels from JSON and YAML, in the shapes that data sets and model configurations use."""

import json
import re
from collections.abc import Iterable
from typing import Any

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.labels import columns
from prefer_fast.labels.columns import NO_CHOICE, Choice
from prefer_fast.labels.structure import with_structure
from prefer_fast.labels.vocabulary import Ancestor, Lineage, Vocabulary, check_depth, quote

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
_TITLE = re.compile("taxonomy|tree|hierarchy|root|data", re.IGNORECASE)
_SENTENCE = re.compile(r"(an?|the) |(\S+ ){7}", re.IGNORECASE)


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


def in_index_order(vocabulary: Vocabulary) -> Vocabulary:
    """Ids that are the indices 0 to n-1 fix the order: writers sort keys as "1", "10", "2"."""
    if vocabulary.ids and columns.are_integers(vocabulary.ids):
        indices = list(map(int, vocabulary.ids))
        order = sorted(range(len(indices)), key=indices.__getitem__)
        if all(indices[at] == index for index, at in enumerate(order)):
            return vocabulary.take(order)
    return vocabulary


def refuse_choice(choice: Choice) -> None:
    if choice != NO_CHOICE:
        raise PreferError("it has no columns to choose from")


def _from_list(items: list[Any], choice: Choice) -> Vocabulary:
    if all(isinstance(item, tuple) for item in items):
        return _from_tree(items, choice)
    if all(isinstance(item, list) and len(item) == 2 for item in items):
        keyed = (columns.look_like_ids(_texts(item[at] for item in items)) for at in (0, 1))
        if choice != NO_CHOICE or any(keyed):
            return Vocabulary(*_pairs(items, choice))
    refuse_choice(choice)
    if all(isinstance(item, list) and item for item in items) and not any(
        type(item[0]) is int for item in items
    ):  # each class's synonyms, shown as ImageNet's lines are
        wordings = list(map(_texts, items))
        first, others = zip(*((texts[0], texts[1:]) for texts in wordings), strict=True)
        return Vocabulary(list(map(", ".join, wordings)), None, first, others)
    return Vocabulary(_texts(items))


def _from_tree(nodes: list[Any], choice: Choice) -> Vocabulary:
    """The classes are the objects that have no children. In a flat list, that is all of them."""
    leaves, lineages = [], []
    waiting: list[tuple[Any, tuple[dict[str, Any], ...]]] = [(node, ()) for node in nodes[::-1]]
    while waiting:
        node, above = waiting.pop()
        if not isinstance(node, tuple | str):
            raise PreferError(f"each of a class's {_CHILDREN} must be an object; got {quote(node)}")
        fields = {"name": node} if isinstance(node, str) else dict(node)
        children = fields.get(_CHILDREN)
        if children and isinstance(children, list):
            above = (*above, fields)
            check_depth(len(above), fields.get("name"))
            waiting += [(child, above) for child in reversed(children)]
        else:
            leaves.append(fields)
            lineages.append(above)
    name_key, id_key, extra_keys = _keys(leaves, choice)
    names, ids, extras = _values(leaves, name_key, id_key, extra_keys)
    if any(lineages):
        distinct = {id(above): above for above in lineages}
        named = {key: _lineage(above, name_key, id_key) for key, above in distinct.items()}
        extras |= {"parent": [named[id(above)] for above in lineages], "parent_id": []}
    return with_structure(names, ids, extras)


def _lineage(objects: Iterable[dict[str, Any]], name_key: str, id_key: str | None) -> Lineage:
    """An object with no name is a mere wrapper."""
    return tuple(
        Ancestor(
            *_texts(one[key] for key in (name_key, id_key) if key and one.get(key) is not None)
        )
        for one in objects
        if one.get(name_key)
    )


def _is_tree_of_names(pairs: tuple[tuple[str, Any], ...]) -> bool:
    """Such as {"Shoes": ["Boots"], "Home": {"Kitchen": ["Kettle"]}}."""
    if columns.look_like_ids(key for key, _ in pairs):
        return False
    inner = [pair for _, value in pairs if isinstance(value, tuple) for pair in value]
    values = [value for _, value in (*pairs, *inner)]
    return all(isinstance(value, list | tuple) or not value for value in values) and any(values)


def _refuse_wordings(tree: Vocabulary) -> Vocabulary:
    """Lists of each class's sentences, or of its names, have the shape of a tree too."""
    parents = [lineage[-1].name if lineage else "" for lineage in tree.parents or ()]
    repeating = {
        parent for parent, name in zip(parents, tree.names, strict=False) if parent == name
    }
    if 2 * sum(map(bool, map(_SENTENCE.match, tree.names))) > len(tree):
        raise PreferError("these are sentences for each class, not labels; give them as prompts")
    if repeating and repeating == set(parents):
        raise PreferError("these look like synonyms; give each class as {name, synonyms}")
    return tree


def _as_nodes(branch: Any, depth: int = 1) -> list[Any]:
    """A tree of names as objects with a name and children."""
    check_depth(depth, branch)
    if isinstance(branch, tuple):
        return [
            (("name", name), (_CHILDREN, _as_nodes(below or [], depth + 1)))
            for name, below in branch
        ]
    if not isinstance(branch, list):
        raise PreferError(f"expected a list of names, or an object of them; got {quote(branch)}")
    return [
        node
        for item in branch
        for node in (_as_nodes(item, depth) if isinstance(item, tuple) else [item])
    ]


def _from_object(pairs: tuple[tuple[str, Any], ...], choice: Choice) -> Vocabulary:
    keys, values = [key.strip(columns.SPACES) for key, _ in pairs], [value for _, value in pairs]
    nested = {key: value for key, value in pairs if isinstance(value, list | tuple)}
    if _CHILDREN in nested:
        return _from_list([pairs], choice)
    for wrapper in _WRAPPERS:
        if wrapper in nested:
            return parse_document(nested[wrapper], choice)
    is_tree = _is_tree_of_names(pairs)
    if len(nested) == len(pairs) == 1 and not columns.look_like_ids(keys):
        is_root = is_tree and isinstance(values[0], tuple) and not _TITLE.fullmatch(keys[0])
        if not is_root:
            return parse_document(values[0], choice)
    if is_tree:
        refuse_choice(choice)
        return _refuse_wordings(_from_tree(_as_nodes(pairs), choice))
    if all(isinstance(value, tuple) for value in values):
        rows = list(map(dict, values))
        names, ids, extras = _values(rows, *_keys(rows, choice))
        return in_index_order(with_structure(names, ids if ids and choice.id else keys, extras))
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
    return in_index_order(
        Vocabulary(keys, texts) if values_are_indices else Vocabulary(texts, keys)
    )


def _keys(rows: list[dict[str, Any]], choice: Choice) -> tuple[str, str | None, dict[str, str]]:
    """The keys of the name, of the id and of each extra. They serve as a table's headings."""
    sample = rows[: columns.SAMPLE_ROWS]
    headings = list(dict.fromkeys(key for row in rows for key in row))[: limits.MAX_LABEL_COLUMNS]
    table = [
        [str(value) if isinstance(value := row.get(key), str | int) else "" for row in sample]
        for key in headings
    ]
    name_at, id_at = columns.pick_by_heading(headings, table, choice)
    extras = columns.pick_extras(headings, (name_at, id_at))
    id_key = None if id_at is None else headings[id_at]
    return headings[name_at], id_key, {extra: headings[at] for extra, at in extras.items()}


def _values(
    rows: list[dict[str, Any]], name_key: str, id_key: str | None, extra_keys: dict[str, str]
) -> tuple[list[str], list[str] | None, dict[str, list[Any]]]:
    names = _texts(row.get(name_key) for row in rows)
    ids = None if id_key is None else _texts(row.get(id_key) for row in rows)
    return names, ids, {extra: [row.get(key) for row in rows] for extra, key in extra_keys.items()}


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
