"""Results as a table, CSV, JSON Lines or an HTML page, written as they arrive."""

from collections.abc import Iterable, Iterator
from typing import TextIO

from prefer_fast.choices import OutputFormat, check_choice
from prefer_fast.output.escaping import spreadsheet_text, terminal_text
from prefer_fast.output.page import write_html
from prefer_fast.output.row import Row
from prefer_fast.output.text import write_csv, write_jsonl, write_table

__all__ = ["Row", "spreadsheet_text", "terminal_text", "write_rows"]


def write_rows(rows: Iterable[Row], format: OutputFormat, stream: TextIO, top_k: int) -> int:
    """Write rows of at most `top_k` labels each, and return how many were errors."""
    check_choice("format", format, OutputFormat)
    errors = 0

    def counted() -> Iterator[Row]:
        nonlocal errors
        for row in rows:
            errors += row.error is not None
            yield row

    if format == "table":
        write_table(counted(), stream)
    elif format == "csv":
        write_csv(counted(), stream, top_k)
    elif format == "jsonl":
        write_jsonl(counted(), stream)
    else:
        write_html(counted(), stream)
    return errors
