"""Where results go, and in which format."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, get_args

from prefer_fast.errors import PreferError
from prefer_fast.runtime.files import atomic_path

_OTHER_SPELLINGS = {"htm": "html", "ndjson": "jsonl", "pq": "parquet"}
# A text table under one of these would only fail later, in another program.
_DATA_SUFFIXES = {"html", "json", "jsonl", "parquet", "tsv", "xls", "xlsx", "xml", "yaml", "yml"}
_DATA_SUFFIXES |= {"gz", "npy", "npz", "pdf", "pkl", "safetensors", "tar", "zip"}


def format_of(output: Path | None, formats: object) -> Any:
    """The member of the Literal type `formats` that the output's suffix names, or else a table."""
    suffix = output.suffix.lower().removeprefix(".") if output else ""
    suffix = _OTHER_SPELLINGS.get(suffix, suffix)
    if suffix in get_args(formats):
        return suffix
    if suffix in _DATA_SUFFIXES:
        raise PreferError(
            f"{output} would not hold what its suffix says; the formats are "
            f"{', '.join(get_args(formats))}, so change the suffix or give --format"
        )
    return "table"


@contextmanager
def text_output(output: Path | None) -> Iterator[TextIO]:
    """stdout, or a file that takes its name only once it is whole."""
    if output is None:
        yield sys.stdout
        sys.stdout.flush()
        return
    with atomic_path(output) as draft, draft.open("a", encoding="utf-8", newline="") as stream:
        yield stream
