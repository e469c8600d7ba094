"""What the long-running commands share: their team, their output and their exit status."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, get_args

from prefer_fast.errors import PreferError
from prefer_fast.runtime.files import atomic_path


def under_torchrun() -> bool:
    """WORLD_SIZE alone is no sign: cluster schedulers set it for jobs that are not one team."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def protect_inputs(output: Path | None, inputs: Iterable[str | Path | None]) -> None:
    if output is None or not output.is_file():
        return
    for path in inputs:
        if path is not None and Path(path).exists() and output.samefile(path):
            raise PreferError(f"{output} is also an input; choose another name for the output")


def format_of(output: Path | None, formats: object) -> Any:
    """The member of the Literal type `formats` that the output's suffix names, or else a table."""
    suffix = output.suffix.lower().removeprefix(".") if output else ""
    return suffix if suffix in get_args(formats) else "table"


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
