"""Labels from CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.labels import columns
from prefer_fast.labels.cleaning import is_comment
from prefer_fast.labels.structure import with_structure
from prefer_fast.labels.vocabulary import Vocabulary, log, quote, quote_some

NumberedRow = tuple[int, list[str]]  # a line number, and the cells up to the last filled one

_DELIMITERS = "\t;,|"
_TITLE_ROWS = 10
_EXCEL_HINT = re.compile(r"sep=(.)\s*")


def parse_table(lines: list[str], usual_delimiter: str, choice: columns.Choice) -> Vocabulary:
    """The layout is decided on the first rows; every row must then fit it."""
    preamble = sum(1 for _ in takewhile(lambda line: not line or is_comment(line), lines))
    lines = [""] * preamble + lines[preamble:]  # blank, so that the line numbers hold
    if hint := _EXCEL_HINT.fullmatch(lines[0]):
        lines, delimiter = ["", *lines[1:]], hint[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda one: _fit(lines, one, usual_delimiter, choice))
    records = _records(lines, delimiter)
    header, sample = _split_header(list(islice(records, columns.SAMPLE_ROWS)), choice)
    if not sample:
        raise PreferError("there are no labels")

    width = len(header or sample[0][1])
    for record in sample:
        _check_width(record, width)
    sampled = _columns(sample, width)
    if columns.count_headings(header) or choice.is_header(header):
        name_at, id_at = columns.pick_by_heading(header, sampled, choice)
    elif choice.headings():
        raise PreferError(
            f"no row has the heading {quote(choice.headings()[0])}; "
            f"the first is {quote_some(header or sample[0][1], 20)}"
        )
    else:
        name_at, id_at = columns.pick_by_content(sampled, choice)

    names, ids = [], []
    extras_at = columns.pick_extras(header, (name_at, id_at))
    extras: dict[str, list[str]] = {key: [] for key in extras_at}
    for line, cells in chain(sample, records):
        if cells == header and id_at is not None:
            continue  # two exports joined end to end
        if len(cells) != width:
            _check_width((line, cells), width)
            cells = cells + [""] * (width - len(cells))
        names.append(cells[name_at] or _missing("name", line, cells))
        if id_at is not None:
            ids.append(cells[id_at] or _missing("id", line, cells))
        for key, at in extras_at.items():
            extras[key].append(cells[at])
    return with_structure(names, ids or None, extras)


def _records(lines: list[str], delimiter: str) -> Iterator[NumberedRow]:
    # Strict, or one stray quote would swallow the rest of the file as a single label.
    trimmed = (line.strip(" ") + "\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip(columns.SPACES) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if len(cells) > limits.MAX_LABEL_COLUMNS:
                raise PreferError(
                    f"line {line} has {len(cells):,} cells; the limit is "
                    f"{limits.MAX_LABEL_COLUMNS:,}, and each label needs a row of its own"
                )
            if cells and not (len(row) == 1 and is_comment(lines[line - 1])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace("\t", "tab")
        raise PreferError(f"line {line} is not valid CSV ({cause}); check its quotes") from error


def _fit(lines: list[str], delimiter: str, usual: str, choice: columns.Choice) -> tuple[bool, ...]:
    """How well a delimiter explains the file. Names hold commas, so counting is not enough."""
    sample: list[NumberedRow] = []
    with suppress(PreferError):
        sample.extend(islice(_records(lines, delimiter), columns.SAMPLE_ROWS))
    split = [cells for _, cells in sample if len(cells) > 1]
    mostly_split = 2 * len(split) > len(sample)
    headed = any(map(columns.count_headings, split[: _TITLE_ROWS if mostly_split else 1]))
    keyed = mostly_split and any(
        columns.look_like_ids(cells[at] for cells in split[1:] or split) for at in (0, -1)
    )
    # A spreadsheet ends short rows with its delimiter, which then is no part of the name.
    everywhere = usual == "," and all(delimiter in lines[line - 1] for line, _ in sample)
    # Under a lone heading, a comma that nobody quoted is still part of the name.
    one_column = not split and any(columns.count_headings(cells) for _, cells in sample[:1])
    chosen = any(map(choice.is_header, split[:_TITLE_ROWS]))
    return chosen, headed, keyed, bool(sample) and everywhere, one_column, delimiter == usual


def _split_header(
    sample: list[NumberedRow], choice: columns.Choice
) -> tuple[list[str], list[NumberedRow]]:
    """The header, or [], and the rows below it. Titles above a header are dropped."""
    for at, (_, cells) in enumerate(sample[:_TITLE_ROWS]):
        if choice.is_header(cells):
            return cells, sample[at + 1 :]
    is_one_column = all(len(cells) == 1 for _, cells in sample[:_TITLE_ROWS])
    needed = 1
    for at, (line, cells) in enumerate(sample[:_TITLE_ROWS]):
        filled = list(filter(None, cells))
        if columns.count_headings(cells) >= needed:
            below = sample[at + 1 :]
            if len(filled) > 1 or (at == 0 and all(len(row) <= len(cells) for _, row in below[:1])):
                return cells, below
            if is_one_column and sample[at - 1][0] < line - 1:
                raise PreferError(
                    f"line {line} ({quote(cells[0])}) may be a header or a label; delete the "
                    "title above it, or put one label a line in a .txt file"
                )
            if is_one_column:
                log.warning("line %d, %s, is read as a label, not a header", line, quote(cells[0]))
        if len(filled) > 1:
            if any(columns.look_like_ids([cell]) for cell in filled):
                break  # data has begun
            needed = 2  # or it may have: one `label` or `title` is no longer enough
    if len(sample) > 2 and len(first := sample[0][1]) > 1:
        for heading, column in zip(first, _columns(sample[1:], len(first)), strict=True):
            if columns.are_integers(column) and not columns.look_like_ids([heading]):
                log.warning("took the first row as a header: %s", quote_some(first))
                return first, sample[1:]
    return [], sample


def _columns(records: list[NumberedRow], width: int) -> list[list[str]]:
    return [[cells[at] if at < len(cells) else "" for _, cells in records] for at in range(width)]


def _check_width(record: NumberedRow, width: int) -> None:
    line, cells = record
    if len(cells) > width:
        raise PreferError(
            f"line {line} has {len(cells)} cells ({quote_some(cells)}) but the first row has "
            f"{width}; start with a header, and quote any name that holds the delimiter, "
            "or put one label a line in a .txt file"
        )


def _missing(what: str, line: int, cells: list[str]) -> str:
    raise PreferError(f"line {line} ({quote(' '.join(filter(None, cells)))}) has no {what}")


def has_header(line: str) -> bool:
    """Whether this first line of a text file is several headings, such as `id,name`."""
    return any(columns.count_headings(line.split(delimiter)) > 1 for delimiter in _DELIMITERS)
