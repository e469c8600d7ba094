"""A vocabulary from a file, or from whatever Python object holds the labels."""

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
from prefer_fast.labels.documents import in_index_order, load_json, parse_document
from prefer_fast.labels.tables import parse_table
from prefer_fast.labels.vocabulary import Vocabulary, check_count, log, quote
from prefer_fast.runtime.files import PathLike, read_text

Labels = Vocabulary | Iterable[str] | Mapping[Any, str] | os.PathLike[str]

_JSON_START = re.compile(r"""\s*(\[\s*("|[{\[]\s*["\d])|\{\s*("[^"\n]*"\s*:|\d+:\s*['"]))""")
_JSON_NAMES = re.compile(r'\s*\[\s*"')
_SYNSET_LINE = re.compile(r"n\d{8} ")
_NUMBERED_LINE = re.compile(r"(\d{1,9})\s*[\s.:,;)]")


def read_labels(path: PathLike) -> Vocabulary:
    """Labels from a text file with one a line, or from CSV, TSV, JSON or JSON Lines."""
    limits.check_file_size(path, limits.MAX_LABEL_FILE_BYTES)
    text = read_text(path)
    try:
        return _parse(text, Path(path).suffix.lower())
    except PreferError as error:
        raise PreferError(f"{path}: {error}") from error


def as_vocabulary(labels: Labels) -> Vocabulary:
    """A checked vocabulary from names, a mapping of id to name, or the Path of a label file."""
    if isinstance(labels, Vocabulary):
        return labels
    if isinstance(labels, os.PathLike):
        return read_labels(labels)
    if isinstance(labels, str):
        raise PreferError(
            f"labels is one string; pass a list, [{quote(labels)}], "
            f"or for a file, read_labels({quote(labels)})"
        )
    if isinstance(labels, Mapping):
        keys, values = _plain(labels), _plain(labels.values())
        if values and all(isinstance(value, Integral) for value in values):
            keys, values = values, keys  # torchvision's class_to_idx
        return in_index_order(values, list(map(str, keys)))
    if not isinstance(labels, Iterable) or getattr(labels, "ndim", 1) != 1:
        raise PreferError(f"labels must be a flat list of names, not {type(labels).__name__}")
    if (index := getattr(labels, "index", None)) is not None and not callable(index):  # pandas
        ids, names = list(index), _plain(labels)
        return Vocabulary(names, None if ids == list(range(len(ids))) else list(map(str, ids)))
    # A set has another order in each process.
    return Vocabulary(_plain(sorted(labels, key=str) if isinstance(labels, Set) else labels))


def _plain(values: Iterable[Any]) -> list[Any]:
    """Up to one value past the limit, with NumPy's strings as Python's."""
    limited = islice(values, limits.MAX_LABELS + 1)
    return [str.__str__(value) if isinstance(value, str) else value for value in limited]


def _parse(text: str, suffix: str) -> Vocabulary:
    if "\0" in text:
        raise PreferError("this is not plain text; save it as UTF-8")
    if not text or text.isspace():
        raise PreferError("there are no labels")
    if suffix == ".json" or (suffix != ".jsonl" and _JSON_START.match(text)):
        if _JSON_NAMES.match(text):  # count them before each becomes an object
            check_count((text.count('"') - text.count('\\"')) // 2)
        return parse_document(load_json(text))
    if text.count("\n") > limits.MAX_LABELS + 1:
        raise PreferError(f"there are too many lines; the limit is {limits.MAX_LABELS:,} labels")
    lines = text.split("\n")  # not splitlines, which also breaks at characters inside a label
    if suffix == ".jsonl":
        numbered = enumerate(lines, 1)
        return parse_document([load_json(line, at) for at, line in numbered if line.strip()])
    if suffix in (".csv", ".tsv"):
        return parse_table(lines, "," if suffix == ".csv" else "\t")
    return _parse_lines(lines)


def _parse_lines(lines: list[str]) -> Vocabulary:
    names = [name for line in lines if (name := line.strip(columns.SPACES))]
    if 2 * sum("\t" in name for name in names) > len(names):
        return parse_table(lines, "\t")  # what a spreadsheet saves as "Text"
    if names and all(map(_SYNSET_LINE.match, names)):
        ids = [name[:9] for name in names]
        return Vocabulary([name[9:].lstrip(columns.SPACES) for name in names], ids)
    # Either could be meant, and a text file promises one label a line: keep them, and say so.
    if len(names) > 1 and _are_numbered(names):
        log.warning(
            "the line numbers stay in the labels, as in %s; use a .csv file if they are ids",
            quote(names[-1]),
        )
    elif names and columns.count_headings(names[:1]):
        log.warning("the first line, %s, is a label; delete it if it is a header", quote(names[0]))
    return Vocabulary(names)


def _are_numbered(names: list[str]) -> bool:
    matches = [_NUMBERED_LINE.match(name) for name in names[1:20]]
    numbers = [int(match[1]) if match else -1 for match in matches]
    return any(numbers == list(range(start, start + len(numbers))) for start in (0, 1, 2))
