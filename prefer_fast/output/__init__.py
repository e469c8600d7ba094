"""Results as a table, CSV, JSON, Parquet or an HTML page, written as they arrive."""

from collections.abc import Iterator
from pathlib import Path

from prefer_fast.choices import OutputFormat
from prefer_fast.output import text
from prefer_fast.output.destinations import text_output
from prefer_fast.output.escaping import spreadsheet_text, terminal_text
from prefer_fast.output.page import write_html
from prefer_fast.output.row import Columns, Row
from prefer_fast.runtime.files import atomic_path

__all__ = ["Columns", "Row", "spreadsheet_text", "terminal_text", "write_rows"]

TEXT_WRITERS = {
    "table": text.write_table,
    "csv": text.write_csv,
    "json": text.write_json,
    "jsonl": text.write_jsonl,
    "html": write_html,
}


def write_rows(
    rows: Iterator[Row], format: OutputFormat, output: Path | None, columns: Columns
) -> None:
    """An `output` of None is stdout, which takes any format but Parquet."""
    if format == "parquet" and output is not None:
        from prefer_fast.output.parquet import write_parquet  # pyarrow is slow to import

        with atomic_path(output) as draft:
            write_parquet(rows, draft, columns)
    else:
        with text_output(output) as stream:
            TEXT_WRITERS[format](rows, stream, columns)
