"""What the long-running commands share: their ranks, their output and their exit status."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, get_args

from prefer_fast.errors import PreferError
from prefer_fast.runtime.files import atomic_path

_OTHER_SPELLINGS = {"htm": "html", "ndjson": "jsonl"}
# A text table under one of these would only fail later, in another program.
_DATA_SUFFIXES = {"html", "json", "jsonl", "parquet", "tsv", "xls", "xlsx", "xml", "yaml", "yml"}
_DATA_SUFFIXES |= {"gz", "npy", "npz", "pdf", "pkl", "safetensors", "zip"}


def under_torchrun() -> bool:
    """WORLD_SIZE alone is no sign: cluster schedulers set it for jobs that do not work together."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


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
def text_output(output: Path | None, scratch: Path | None = None) -> Iterator[TextIO]:
    """stdout, or a file that takes its name only once it is whole."""
    if output is not None:
        with (
            atomic_path(output, scratch) as draft,
            draft.open("a", encoding="utf-8", newline="") as stream,
        ):
            yield stream
        return
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)


def exit_if_failed(failed: int, images: int) -> None:
    if failed:
        print(f"{failed:,} of {images:,} images failed", file=sys.stderr)
        sys.exit(1)
