"""Which column of a table holds the names, and which the ids."""

import re
from collections.abc import Iterable, Sequence

from prefer_fast.errors import PreferError
from prefer_fast.labels.vocabulary import quote_some

Column = Sequence[str]

SAMPLE_ROWS = 1_000  # enough to tell a layout by

# Headings, without case, spaces or punctuation. An earlier pattern outranks a later one.
_NAME_HEADINGS = [
    re.compile(r"(display|common)names?"),
    re.compile(r"(class|label|category|object)?names?"),
    re.compile(r"(class)?labels?|class(es)?"),
    re.compile(r"category|categories"),
    re.compile(r"description|title|text|words|lemmas?"),
]
_LONE_HEADINGS = [*_NAME_HEADINGS[:-1], re.compile("id")]  # alone, `text` or `key` is a class
_ID_HEADINGS = [
    re.compile(r"(class|label|category)?ids?"),
    re.compile(r"wnid|synset(id)?|mid|(class|label|category)?code|sku|key"),
    re.compile(r"(class|label|category)?(index|idx|number|num|no|nr)"),
]
_ID = re.compile(r"[^\s,;|\d]*\d[^\s,;|]*")  # 7, n01440764, /m/01g317, SKU-12
_INTEGER = re.compile(r"-?\d{1,18}")

# Spaces that editors leave around a value, the invisible ones included.
SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\ufeff"


def look_like_ids(values: Iterable[str]) -> bool:
    return all(map(_ID.fullmatch, values))


def are_integers(values: Iterable[str]) -> bool:
    return all(map(_INTEGER.fullmatch, values))


def count_headings(cells: Sequence[str]) -> int:
    """How many cells are headings that we know; 0 for a row of data, such as `n07,label`."""
    filled = list(filter(None, cells))
    patterns = _LONE_HEADINGS if len(filled) == 1 else _NAME_HEADINGS + _ID_HEADINGS
    known = sum(map(len, _ranked(filled, patterns)))
    return 0 if known == 1 and any(map(_ID.fullmatch, filled)) else known


def pick_by_heading(headings: Sequence[str], columns: Sequence[Column]) -> tuple[int, int | None]:
    """The positions of the name column and of the id column, if there is one."""
    id_at = next((rank[0] for rank in _ranked(headings, _ID_HEADINGS) if rank), None)
    ranks = _ranked(headings, _NAME_HEADINGS)
    # `label` or `class` often heads the ids, with the names in another column.
    is_coded = look_like_ids if id_at is None else are_integers
    coded = [at for rank in ranks[2:] for at in rank if is_coded(columns[at])]
    others = [at for at, column in enumerate(columns) if at != id_at and any(column)]
    worded = [at for at in others if not look_like_ids(columns[at])]

    preferences = [[at for at in rank if at not in coded] for rank in ranks]
    preferences += [worded, coded] if id_at is None else [coded, worded]
    choices = next(filter(None, preferences), others)
    if len(choices) != 1:
        raise PreferError(
            f"cannot tell which of {quote_some(headings)} holds the labels; "
            "exactly one should be called 'name'"
        )
    if id_at is None:
        spare = (at for rank in ranks for at in rank if at != choices[0])
        id_at = next((at for at in spare if look_like_ids(columns[at])), None)
    return choices[0], id_at


def pick_by_content(columns: Sequence[Column]) -> tuple[int, int | None]:
    """As `pick_by_heading`, for a table with no header."""
    filled = [at for at, column in enumerate(columns) if any(column)]
    if not filled:
        raise PreferError("there are no labels")
    if len(filled) == 1:
        return filled[0], None
    coded = [at for at in filled if look_like_ids(filter(None, columns[at]))]
    worded = [at for at in filled if at not in coded]
    if len(worded) == 1:
        return worded[0], coded[0]
    if len(filled) == len(coded) == 2 and are_integers(columns[coded[0]]):
        return coded[1], coded[0]  # names such as 007 or B52, after their index
    raise PreferError(
        f"cannot tell which of {quote_some([columns[at][0] for at in filled])} is the label; "
        "add a header such as id,name, or put one label a line in a .txt file"
    )


def _ranked(headings: Sequence[str], patterns: list[re.Pattern[str]]) -> list[list[int]]:
    """For each pattern, the positions of the headings that it matches."""
    plain = [re.sub(r"[\W_]", "", heading).lower() for heading in headings]
    return [[at for at, text in enumerate(plain) if p.fullmatch(text)] for p in patterns]
