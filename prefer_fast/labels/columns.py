"""Which column of a table holds the names, and which the ids."""

import re
from collections.abc import Iterable, Sequence

from prefer_fast.errors import PreferError
from prefer_fast.labels.vocabulary import quote_some

Column = Sequence[str]

# Headings, without case, spaces or punctuation. An earlier pattern outranks a later one.
_NAME_HEADINGS = [
    re.compile(r"(display|common)names?"),
    re.compile(r"(class|label|category|object)?names?"),
    re.compile(r"(class)?labels?|class(es)?"),
    re.compile(r"category|categories|description|title|text|words|lemmas?"),
]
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


def is_header(cells: Sequence[str]) -> bool:
    """True if the row has a heading that we know, and no number, as a row of data would."""
    known = any(_ranked(cells, _NAME_HEADINGS + _ID_HEADINGS))
    return known and not any(map(_INTEGER.fullmatch, cells))


def pick_by_heading(headings: Sequence[str], columns: Sequence[Column]) -> tuple[int, int | None]:
    """The positions of the name column and of the id column, if there is one."""
    id_column = next((rank[0] for rank in _ranked(headings, _ID_HEADINGS) if rank), None)
    named = [rank for rank in _ranked(headings, _NAME_HEADINGS) if rank]
    # `label` or `LabelName` often heads the ids, with the names in another column.
    coded = [at for rank in named for at in rank if look_like_ids(columns[at])]
    worded = [left for rank in named if (left := [at for at in rank if at not in coded])]
    others = [at for at, column in enumerate(columns) if at != id_column and any(column)]
    other_words = [at for at in others if not look_like_ids(columns[at])]

    if worded and (id_column is None or not coded or are_integers(columns[coded[0]])):
        choices = worded[0]
    elif named and (id_column is not None or not other_words):
        choices = named[0]
    else:
        choices = other_words or others
    if len(choices) != 1:
        raise PreferError(
            f"cannot tell which of {quote_some(headings)} holds the labels; "
            "call that one, and no other, 'name'"
        )
    if id_column is None:
        id_column = next((at for at in coded if at != choices[0]), None)
    return choices[0], id_column


def pick_by_content(columns: Sequence[Column]) -> tuple[int, int | None]:
    """As `pick_by_heading`, for a table with no header."""
    filled = [at for at, column in enumerate(columns) if any(column)]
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
