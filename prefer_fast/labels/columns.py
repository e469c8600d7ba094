"""Which column of a table holds the names, and which the ids."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.labels.vocabulary import quote, quote_some

Column = Sequence[str]

SAMPLE_ROWS = 1_000  # enough to tell a layout by
LONGEST_LINE = 2 * limits.MAX_LABEL_CHARACTERS  # a name and an id
CODE = re.compile(r"[A-Za-z]{1,2}\d{7,}|/[mg]/\d\w+")  # WordNet's and Freebase's; never a name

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
EXTRA_HEADINGS = {
    "prompt": re.compile("prompt"),
    "synonyms": re.compile("synonyms?"),
    "parent": re.compile("parent(name|category)?|parents|supercategory"),
    "parent_id": re.compile("parent(category)?(id|code)"),
}
_ANY_HEADING = [*_NAME_HEADINGS, *_ID_HEADINGS, *EXTRA_HEADINGS.values()]
_OTHER_ID_HEADING = re.compile(r"(?!(?i:parent)).*([\W_](?i:id)|[a-z]I[dD])")  # tag_id, itemId
_ID = re.compile(r"[^\s,;|\d]*\d[^\s,;|]*")  # 7, n01440764, /m/01g317, SKU-12
_INTEGER = re.compile(r"-?\d{1,18}")

# Spaces that editors leave around a value, the invisible ones included.
SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\ufeff"


class Choice(NamedTuple):
    """The columns that the user named, each by its heading or by its number from 1."""

    name: str | int | None = None
    id: str | int | None = None

    def headings(self) -> list[str]:
        return [column for column in self if isinstance(column, str) and not column.isdecimal()]

    def is_header(self, cells: Sequence[str]) -> bool:
        return any(_plain(heading) in map(_plain, cells) for heading in self.headings())

    def positions(self, headings: Sequence[str]) -> list[int | None]:
        """A table with no header has empty `headings`, one for each column."""
        return [None if column is None else _position(column, headings) for column in self]


NO_CHOICE = Choice()


def _position(column: str | int, headings: Sequence[str]) -> int:
    found = [at for at, heading in enumerate(headings) if _plain(heading) == _plain(str(column))]
    if len(found) == 1 and not isinstance(column, int):
        return found[0]
    if str(column).isdecimal() and 1 <= int(column) <= len(headings):
        return int(column) - 1
    listed = quote_some(headings, 20) if any(headings) else f"numbered 1 to {len(headings)}"
    raise PreferError(f"there is no single column {quote(column)}; the columns are {listed}")


def look_like_ids(values: Iterable[str]) -> bool:
    return all(map(_ID.fullmatch, values))


def are_integers(values: Iterable[str]) -> bool:
    return all(map(_INTEGER.fullmatch, values))


def count_headings(cells: Sequence[str]) -> int:
    """How many cells are headings that we know; 0 for a row of data, such as `n07,label`."""
    filled = list(filter(None, cells))
    patterns = _LONE_HEADINGS if len(filled) == 1 else _ANY_HEADING
    known = sum(map(len, _ranked(filled, patterns)))
    return 0 if known == 1 and any(map(_ID.fullmatch, filled)) else known


def pick_by_heading(
    headings: Sequence[str], columns: Sequence[Column], choice: Choice
) -> tuple[int, int | None]:
    """The positions of the name column and of the id column, if there is one."""
    name_at, id_at = choice.positions(headings)
    ranks = _ranked(headings, _NAME_HEADINGS)
    # `label` and `class` head names, unless what is under them cannot be one.
    coded = [at for rank in ranks[1:3] for at in rank if are_codes(columns[at])]
    if id_at is None:
        plain_ids = [at for rank in _ranked(headings, _ID_HEADINGS) for at in rank]
        id_at = next((at for at in plain_ids if at != name_at), None)
    if name_at is None:
        name_at = _name_column(headings, columns, id_at, coded)
    if id_at is None:
        other_ids = [at for at, text in enumerate(headings) if _OTHER_ID_HEADING.fullmatch(text)]
        unique = [at for at in other_ids + coded if len(set(columns[at])) == len(columns[at])]
        id_at = next((at for at in unique if at != name_at and all(columns[at])), None)
    return name_at, id_at


def pick_extras(headings: Sequence[str], taken: Collection[int | None]) -> dict[str, int]:
    """The position of each optional column that the table has."""
    ranks = _ranked(headings, list(EXTRA_HEADINGS.values()))
    free = [[at for at in rank if at not in taken] for rank in ranks]
    return {key: rank[0] for key, rank in zip(EXTRA_HEADINGS, free, strict=True) if rank}


def _name_column(
    headings: Sequence[str], columns: Sequence[Column], id_at: int | None, coded: list[int]
) -> int:
    filled = [at for at, column in enumerate(columns) if at != id_at and any(column)]
    extras = pick_extras(headings, ()).values()
    filled = [at for at in filled if at not in extras] or filled
    worded = [at for at in filled if not are_codes(columns[at])]
    ranks = _ranked(headings, _NAME_HEADINGS)
    # A category that repeats is a level above the classes, where another column tells them apart.
    variety = max((len(set(columns[at])) for at in worded), default=0)
    if any(len(set(columns[at])) < variety for at in ranks[3] if at in worded):
        ranks[3:] = []
    preferences = [[at for at in rank if at not in coded] for rank in ranks]
    preferences += [worded, coded] if id_at is None else [coded, worded]
    choices = next(filter(None, preferences), filled)
    if len(choices) != 1:
        raise PreferError(
            f"cannot tell which of {quote_some(headings, 20)} holds the labels; "
            "call that one 'name', or give it as --name-column"
        )
    return choices[0]


def are_codes(column: Column) -> bool:
    return are_integers(column) or all(map(CODE.fullmatch, column))


def pick_by_content(columns: Sequence[Column], choice: Choice) -> tuple[int, int | None]:
    """As `pick_by_heading`, for a table with no header."""
    name_at, id_at = choice.positions([""] * len(columns))
    if name_at is not None:
        return name_at, id_at
    if id_at is not None:
        others = [[] if at == id_at else column for at, column in enumerate(columns)]
        return pick_by_content(others, NO_CHOICE)[0], id_at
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
        "add a header such as id,name, give its number as --name-column, "
        "or put one label a line in a .txt file"
    )


def _ranked(headings: Sequence[str], patterns: list[re.Pattern[str]]) -> list[list[int]]:
    """For each pattern, the positions of the headings that it matches."""
    plain = list(map(_plain, headings))
    return [[at for at, text in enumerate(plain) if p.fullmatch(text)] for p in patterns]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower() or heading
