"""A vocabulary from a file, or from whatever Python object holds the labels."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Set
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.labels import columns
from prefer_fast.labels.cleaning import is_comment
from prefer_fast.labels.documents import in_index_order, load_json, load_yaml, parse_document
from prefer_fast.labels.foreign import refuse_foreign
from prefer_fast.labels.lines import parse_lines
from prefer_fast.labels.structure import split_paths
from prefer_fast.labels.tables import has_header, parse_table
from prefer_fast.labels.vocabulary import Vocabulary, check_count, check_depth, quote
from prefer_fast.runtime.files import PathLike, read_text

Labels = Vocabulary | Iterable[str | Mapping[str, Any]] | Mapping[Any, Any] | os.PathLike[str]

_JSON_START = re.compile(r"""\s*(\[\s*("|[{\[]\s*["\d])|\{\s*"[^"\n]*"\s*:)""")
_JSON_NAMES = re.compile(r'\s*\[\s*"')
_YAML_NAMES = re.compile(r"^(names|classes|labels):[ \t]*(\[|$)", re.MULTILINE)


def read_labels(
    path: PathLike, *, name_column: str | int | None = None, id_column: str | int | None = None
) -> Vocabulary:
    """Labels from a text file with one a line, or from CSV, TSV, JSON, JSON Lines or YAML.

    `name_column` and `id_column` are each a heading, or a column's number from 1.
    """
    vocabulary = read_keys(path, name_column=name_column, id_column=id_column)
    if all(map(columns.CODE.fullmatch, vocabulary.names)):
        raise PreferError(
            f"{path}: these are ids, such as {quote(vocabulary.names[0])}, and not names; "
            "put each one's name after it"
        )
    if all("{}" in name or "{c}" in name for name in vocabulary.names):
        raise PreferError(f"{path}: these are templates, not labels")
    try:
        return split_paths(vocabulary)
    except PreferError as error:
        raise PreferError(f"{path}: {error}") from error


def read_keys(
    path: PathLike, *, name_column: str | int | None = None, id_column: str | int | None = None
) -> Vocabulary:
    """As `read_labels`, for a file that only points at classes, so that ids alone will do."""
    limits.check_file_size(path, limits.MAX_LABEL_FILE_BYTES)
    text = read_text(path)
    try:
        return _parse(text, Path(path).suffix.lower(), columns.Choice(name_column, id_column))
    except PreferError as error:
        raise PreferError(f"{path}: {error}") from error


def as_vocabulary(labels: Labels) -> Vocabulary:
    """A checked vocabulary from any of the forms that `Classifier.build` takes."""
    if isinstance(labels, Vocabulary):
        return labels
    if isinstance(labels, os.PathLike):
        return read_labels(labels)
    if isinstance(labels, str):
        raise PreferError(
            f"labels is one string; pass a list, [{quote(labels)}], "
            f"or for a file, read_labels({quote(labels)})"
        )
    return split_paths(_from_python(labels))


def _from_python(labels: Any) -> Vocabulary:
    if hasattr(labels, "columns") and hasattr(labels, "to_json"):  # a pandas DataFrame
        table = labels.convert_dtypes().to_json(orient="records")  # gaps make floats of ids
        return parse_document(load_json(table), columns.NO_CHOICE)
    if isinstance(labels, Mapping):
        keys, values = _plain(labels), _plain(labels.values())
        if any(isinstance(value, Mapping | list) for value in values):
            return parse_document(_as_document(labels), columns.NO_CHOICE)
        if values and all(isinstance(value, Integral) for value in values):
            keys, values = values, keys  # torchvision's class_to_idx
        return in_index_order(Vocabulary(values, list(map(str, keys))))
    if not isinstance(labels, Iterable) or getattr(labels, "ndim", 1) != 1:
        raise PreferError(f"labels must be a flat list of names, not {type(labels).__name__}")
    if (index := getattr(labels, "index", None)) is not None and not callable(index):  # pandas
        ids, names = list(index), _plain(labels)
        return Vocabulary(names, None if ids == list(range(len(ids))) else list(map(str, ids)))
    # A set has another order in each process.
    items = _plain(sorted(labels, key=str) if isinstance(labels, Set) else labels)
    if any(issubclass(kind, Mapping) for kind in set(map(type, items))):
        objects = [item if isinstance(item, Mapping) else {"name": item} for item in items]
        return parse_document(_as_document(objects), columns.NO_CHOICE)
    return Vocabulary(items)


def _as_document(value: Any, depth: int = 0) -> Any:
    """As `load_json` would give it."""
    check_depth(depth // 2, value)  # a level of a tree is an object and a list
    if isinstance(value, Mapping):
        return tuple((str(key), _as_document(item, depth + 1)) for key, item in value.items())
    if isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return [_as_document(item, depth + 1) for item in value]
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float):  # how pandas holds a gap, and whole numbers beside one
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    return value


def _plain(values: Iterable[Any]) -> list[Any]:
    """Up to one value past the limit, with NumPy's strings as Python's."""
    limited = islice(values, limits.MAX_LABELS + 1)
    return [str.__str__(value) if isinstance(value, str) else value for value in limited]


def _parse(text: str, suffix: str, choice: columns.Choice) -> Vocabulary:
    if "\0" in text:
        raise PreferError("this is not plain text; save it as UTF-8")
    if not text or text.isspace():
        raise PreferError("there are no labels")
    if suffix == ".json" or (suffix not in (".jsonl", ".ipynb") and _JSON_START.match(text)):
        if _JSON_NAMES.match(text):  # count them before each becomes an object
            check_count((text.count('"') - text.count('\\"')) // 2)
        return parse_document(load_json(text), choice)
    if text.count("\n") > limits.MAX_LABELS + 1:
        raise PreferError(f"there are too many lines; the limit is {limits.MAX_LABELS:,} labels")
    if suffix in (".yaml", ".yml") or _YAML_NAMES.search(text, 0, 4096):
        return _parse_yaml(text, choice)
    lines = text.split("\n")  # not splitlines, which also breaks at characters inside a label
    if suffix == ".jsonl":
        objects = [load_json(line, at) for at, line in enumerate(lines, 1) if line.strip()]
        return parse_document(objects, choice)
    if suffix in (".csv", ".tsv"):
        if text.startswith(("<", "version ")):  # a failed download
            refuse_foreign(lines, suffix)
        return parse_table(lines, "," if suffix == ".csv" else "\t", choice)
    return _parse_text(lines, suffix, choice)


def _parse_yaml(text: str, choice: columns.Choice) -> Vocabulary:
    document = load_yaml(text)
    vocabulary = parse_document(document, choice)
    # Any file of settings is a mapping, so one with no ids in it is not taken for labels.
    is_flat = isinstance(document, tuple) and all(isinstance(value, str) for _, value in document)
    if is_flat and not columns.look_like_ids(vocabulary.ids or []):
        raise PreferError("it has no list of labels under a key such as names")
    return vocabulary


def _parse_text(lines: list[str], suffix: str, choice: columns.Choice) -> Vocabulary:
    filled = [stripped for line in lines if (stripped := line.strip(columns.SPACES))]
    kept = [line for line in filled if not is_comment(line)]
    if len(kept) < len(filled):  # among comments, a lone # is a blank one
        kept = [line for line in kept if line != "#"]
    if not kept:
        raise PreferError("there are no labels")
    refuse_foreign(kept, suffix)
    if 2 * sum("\t" in line for line in kept) > len(kept):
        return parse_table(lines, "\t", choice)  # what a spreadsheet saves as "Text"
    if choice != columns.NO_CHOICE or has_header(kept[0]):
        return parse_table(lines, ",", choice)
    return parse_lines(kept)
