"""The plain-text formats: a table, CSV and JSON Lines."""

import csv
import json
from collections.abc import Iterator
from itertools import chain, islice, repeat, zip_longest
from tempfile import SpooledTemporaryFile
from typing import TextIO

from rich.cells import cell_len

from prefer_fast.output.escaping import spreadsheet_text, terminal_text
from prefer_fast.output.row import Row

_MEASURED_ROWS = 64
_WIDEST_PATH, _WIDEST_LABEL = 100, 40


def write_table(rows: Iterator[Row], stream: TextIO) -> None:
    """Columns are as wide as the first rows need. A longer cell later on is never cut."""
    first_rows = list(islice(rows, _MEASURED_ROWS))
    measured = [_table_cells(row)[: 1 if row.error else None] for row in first_rows]
    widths = [
        min(max(map(cell_len, column)), _WIDEST_LABEL if at else _WIDEST_PATH)
        for at, column in enumerate(zip_longest(*measured, fillvalue=""))
    ]
    for row in chain(first_rows, rows):
        cells = [
            cell.ljust(width if cell.isascii() else width + len(cell) - cell_len(cell))
            for cell, width in zip(_table_cells(row), chain(widths, repeat(0)), strict=False)
        ]
        stream.write("  ".join(cells).rstrip(" ") + "\n")


def write_csv(rows: Iterator[Row], stream: TextIO, top_k: int) -> None:
    # Only a good row tells whether there are ids, so errors before it wait, on disk if many.
    with SpooledTemporaryFile(max_size=1 << 20, mode="w+") as waiting:
        first_good = []
        for row in rows:
            if row.error is None:
                first_good.append(row)
                break
            waiting.write(json.dumps([row.path, row.error]) + "\n")
        waiting.seek(0)
        early_errors = (Row(path, [], None, [], error) for path, error in map(json.loads, waiting))

        with_ids = any(row.ids for row in first_good)
        fields = ("label", "id", "probability") if with_ids else ("label", "probability")
        ranks = range(1, (len(first_good[0].labels) if first_good else top_k) + 1)
        header = ["path", *(f"{field}_{rank}" for rank in ranks for field in fields)]
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow([*header, "error"])
        for row in chain(early_errors, first_good, rows):
            cells = _csv_cells(row)
            padding = [""] * (len(header) - len(cells))
            writer.writerow([*cells, *padding, spreadsheet_text(row.error or "")])


def write_jsonl(rows: Iterator[Row], stream: TextIO) -> None:
    """The exact format: nothing is altered, and JSON's own escapes keep it ASCII."""
    for row in rows:
        record: dict[str, object] = {"path": row.path}
        if row.error is not None:
            record["error"] = row.error
        else:
            record["labels"] = row.labels
            if row.ids is not None:
                record["ids"] = row.ids
            record["probabilities"] = row.probabilities
        stream.write(json.dumps(record) + "\n")


def _table_cells(row: Row) -> list[str]:
    if row.error is not None:
        return [terminal_text(row.path), f"error: {terminal_text(row.error)}"]
    ranked = zip(row.probabilities, row.captions(), strict=True)
    return [terminal_text(row.path), *(f"{p:6.1%} {terminal_text(text)}" for p, text in ranked)]


def _csv_cells(row: Row) -> list[str]:
    cells = [spreadsheet_text(row.path)]
    for rank, label in enumerate(row.labels):
        cells.append(spreadsheet_text(label))
        if row.ids:
            cells.append(spreadsheet_text(row.ids[rank]))
        cells.append(f"{row.probabilities[rank]:.6g}")
    return cells
