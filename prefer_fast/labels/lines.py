"""Labels from plain text: one a line, perhaps each with an id before or after it."""

import re

from prefer_fast.errors import PreferError
from prefer_fast.labels import columns
from prefer_fast.labels.vocabulary import Vocabulary, log, quote

_NUMBER, _NAME = r"(?P<id>\d{1,18})", r"(?P<name>\S.*?)"
_CODE = rf"(?P<id>{columns.CODE.pattern})"
_MARK = r"\s+[-–]\s+|\s*[=|;]\s*|:\s+|,\s*(?!\d{3}\b)"  # 1:43 and 1,000 are one number
# A code, or a number that is set off by punctuation, is never part of the name.
_SURE_IDS = [
    re.compile(rf"{_CODE}(?:{_MARK}|[-_:]|\s+){_NAME}"),
    re.compile(rf"{_NUMBER}(?:{_MARK}|[.)]\s+|:(?!\d)){_NAME}"),
    re.compile(rf"{_NAME}(?:{_MARK}|:|\s+){_CODE}"),
    re.compile(rf"{_NAME}(?:{_MARK}|(?<!\d)[:,]){_NUMBER}"),
]
_BARE_NUMBERS = [re.compile(rf"{_NUMBER}\s+{_NAME}"), re.compile(rf"{_NAME}\s+{_NUMBER}")]
_BULLET = re.compile(r"[-*•]\s+")
_NEVER_BY_CHANCE = 10  # lines that each start, or each end, with a number
_HOW_TO_SETTLE = "save it as a .csv file with the heading id,name or, to keep the numbers, name"


def parse_lines(lines: list[str]) -> Vocabulary:
    """From stripped lines, with no blank ones or comments among them."""
    if len(lines) > 1 and columns.count_headings(lines[:1]):
        raise PreferError(
            f"the first line, {quote(lines[0])}, may be a heading or a label; delete it, "
            "or move it further down"
        )
    if all(map(_BULLET.match, lines)):
        lines = [_BULLET.sub("", line, count=1) for line in lines]
    for pattern in _SURE_IDS:
        if split := _split(pattern, lines):
            return Vocabulary(*split)
    for pattern in _BARE_NUMBERS:
        if (split := _split(pattern, lines)) and _are_ids(*split, lines[-1]):
            return Vocabulary(*split)
    return Vocabulary(lines)


def _split(pattern: re.Pattern[str], lines: list[str]) -> tuple[list[str], list[str]] | None:
    """Names and ids, if every line has both and no id is repeated."""
    names, ids = [], []
    for line in lines:
        if len(line) > columns.LONGEST_LINE or not (match := pattern.fullmatch(line)):
            return None
        names.append(match["name"])
        ids.append(match["id"])
    return (names, ids) if len(set(ids)) == len(ids) else None


def _are_ids(names: list[str], ids: list[str], example: str) -> bool:
    """Whether these are like `0 dog`, and not like `7 wonders` or `grade 1`."""
    numbers, different_names = list(map(int, ids)), len(set(names))
    if different_names <= max(1, len(names) / 2):
        return False  # the numbers are what tells the classes apart
    has_no_gap = max(numbers) - min(numbers) < len(numbers)
    count_up = min(numbers) <= 1 and (has_no_gap or numbers == sorted(numbers))
    names_suffice = different_names >= 0.9 * len(names)
    if count_up and names_suffice:
        return True
    if (count_up and has_no_gap) or (names_suffice and len(names) >= _NEVER_BY_CHANCE):
        raise PreferError(
            f"the number on each line, as in {quote(example)}, may be an id or part of the name; "
            + _HOW_TO_SETTLE
        )
    if names_suffice:
        log.warning("%s keeps its number; if that is an id, use a .csv file", quote(example))
    return False
