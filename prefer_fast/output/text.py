"""The plain-text formats: a table, CSV, JSON and JSON Lines."""

import csv
import json
from collections.abc import Iterator
from itertools import chain, islice, repeat, zip_longest
from typing import TextIO

from rich.cells import cell_len

from prefer_fast.output.escaping import spreadsheet_text, terminal_text
from prefer_fast.output.row import NO_LABEL, SINGULARS, Columns, Row

_MEASURED_ROWS = 64
_WIDEST_PATH, _WIDEST_LABEL = 100, 40


def write_table(rows: Iterator[Row], stream: TextIO, columns: Columns) -> None:
    """Columns are as wide as the first rows need. A longer cell later on is never cut."""
    first_rows = list(islice(rows, _MEASURED_ROWS))
    measured = [_table_cells(row, columns)[: 1 if row.error else None] for row in first_rows]
    widths = [
        min(max(map(cell_len, column)), _WIDEST_LABEL if at else _WIDEST_PATH)
        for at, column in enumerate(zip_longest(*measured, fillvalue=""))
    ]
    for row in chain(first_rows, rows):
        cells = [
            cell.ljust(width if cell.isascii() else width + len(cell) - cell_len(cell))
            for cell, width in zip(
                _table_cells(row, columns), chain(widths, repeat(0)), strict=False
            )
        ]
        stream.write("  ".join(cells).rstrip(" ") + "\n")


def write_csv(rows: Iterator[Row], stream: TextIO, columns: Columns) -> None:
    of_image, of_labels = columns.of_image, columns.of_labels
    ranks = range(1, columns.top_k + 1)
    header = [*of_image, *(f"{SINGULARS[field]}_{rank}" for rank in ranks for field in of_labels)]
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*header, "error"])
    for row in rows:
        by_label = zip(*(getattr(row, field) or () for field in of_labels), strict=True)
        values = chain((getattr(row, field) for field in of_image), *by_label)
        cells = list(map(_csv_cell, values))
        writer.writerow([*cells, *[""] * (len(header) - len(cells)), _csv_cell(row.error)])


def write_jsonl(rows: Iterator[Row], stream: TextIO, columns: Columns) -> None:
    stream.writelines(f"{record}\n" for record in _json_records(rows, columns))


def write_json(rows: Iterator[Row], stream: TextIO, columns: Columns) -> None:
    stream.write("[")
    for number, record in enumerate(_json_records(rows, columns)):
        stream.write(f"{',' if number else ''}\n{record}")
    stream.write("\n]\n")


def _json_records(rows: Iterator[Row], columns: Columns) -> Iterator[str]:
    """The exact format: nothing is altered, and JSON's own escapes keep it ASCII."""
    good, failed = [*columns.of_image, *columns.of_labels], [*columns.of_image, "error"]
    for row in rows:
        fields = good if row.error is None else failed
        yield json.dumps({field: getattr(row, field) for field in fields})


def _table_cells(row: Row, columns: Columns) -> list[str]:
    path = terminal_text(row.place())
    if row.error is not None:
        return [path, f"error: {terminal_text(row.error)}"]
    ranked = zip(row.probabilities, row.captions(columns.scores), strict=True)
    return [path, *([f"{p:6.1%} {terminal_text(text)}" for p, text in ranked] or [NO_LABEL])]


def _csv_cell(value: str | float | None) -> object:
    if isinstance(value, str):
        return spreadsheet_text(value)
    return f"{value:.6g}" if isinstance(value, float) else value
