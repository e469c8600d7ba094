"""Writing findings as text, JSON or CSV."""

import csv
import json
from dataclasses import asdict
from typing import TextIO

from rich.cells import cell_len

from prefer_fast.choices import check_choice
from prefer_fast.evaluation.findings import Findings, Record
from prefer_fast.evaluation.settings import ReportFormat
from prefer_fast.evaluation.tables import Table, tables
from prefer_fast.output import spreadsheet_text, terminal_text


def write_findings(findings: Findings, format: ReportFormat, stream: TextIO) -> None:
    check_choice("format", format, ReportFormat)
    if format == "json":
        stream.write(json.dumps(asdict(findings)) + "\n")
    elif format == "csv":
        _write_csv(findings.results, stream)
    else:
        stream.writelines(f"{line}\n" for line in describe_data(findings))
        for table in tables(findings):
            _write_table(table, stream)


def describe_data(findings: Findings) -> list[str]:
    """Lines that say what was measured, and what was left out."""
    lines = []
    for data in findings.datasets:
        sizes = f"{data['images']:,} images of {data['classes']:,} classes"
        lines += [f"{data['data']} ({data['model']}): {sizes}", *(f"  {n}" for n in data["notes"])]
    return list(map(terminal_text, lines))


def _write_table(table: Table, stream: TextIO) -> None:
    """Aligned for a terminal, and valid Markdown."""
    header, *rows = (
        [terminal_text(cell).replace("|", "\\|") for cell in row]
        for row in (table.header, *table.rows)
    )
    widths = [max(3, *map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    stream.write(f"\n{terminal_text(table.title)}\n\n")
    for row in (header, rule, *rows):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]
        stream.write(f"| {' | '.join(cells)} |\n")


def _write_csv(records: list[Record], stream: TextIO) -> None:
    """Lists, such as single draws and histograms, are left to JSON."""
    rows = [
        {key: _csv_cell(value) for key, value in record.items() if not isinstance(value, list)}
        for record in records
    ]
    columns = dict.fromkeys(key for row in rows for key in row)
    writer = csv.DictWriter(stream, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    return spreadsheet_text(value) if isinstance(value, str) else value
