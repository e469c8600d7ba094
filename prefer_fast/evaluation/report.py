"""Writing findings as text, JSON or CSV."""

import csv
import io
import json
from dataclasses import asdict
from typing import TextIO

import rich.table
from rich import box
from rich.console import Console
from rich.table import Column
from rich.text import Text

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
        write_csv(findings.results, stream)
    else:
        stream.writelines(f"{line}\n" for line in describe_data(findings))
        for table in tables(findings):
            write_table(table, stream)


def describe_data(findings: Findings) -> list[str]:
    """Lines that say what was measured, and what was left out."""
    lines = []
    for data in findings.datasets:
        sizes = f"{data['images']:,} images of {data['classes']:,} classes"
        lines += [f"{data['data']} ({data['model']}): {sizes}", *(f"  {n}" for n in data["notes"])]
    return list(map(terminal_text, lines))


def write_table(table: Table, stream: TextIO) -> None:
    """Aligned for a terminal, and valid Markdown."""
    header, *rows = (
        [Text(terminal_text(cell).replace("|", "\\|")) for cell in row]
        for row in (table.header, *table.rows)
    )
    columns = (Column(name, justify="right" if at else "left") for at, name in enumerate(header))
    grid = rich.table.Table(*columns, box=box.MARKDOWN)
    for row in rows:
        grid.add_row(*row)
    # Wide enough that no cell is ever wrapped or cut.
    console = Console(file=io.StringIO(), width=1 << 20, color_system=None, force_jupyter=False)
    with console.capture() as drawn:
        console.print(grid)
    stream.write(f"\n{terminal_text(table.title)}\n\n{drawn.get().strip()}\n")


def write_csv(records: list[Record], stream: TextIO) -> None:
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
