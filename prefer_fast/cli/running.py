"""What the long-running commands share: their ranks and their exit status."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def under_torchrun() -> bool:
    """WORLD_SIZE alone is no sign: cluster schedulers set it for jobs that do not work together."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


@contextmanager
def quiet_pipe() -> Iterator[None]:
    """For a command that prints to a reader such as `head`."""
    try:
        yield
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)


def exit_if_failed(failed: int, images: int) -> None:
    if failed:
        print(f"{failed:,} of {images:,} images failed", file=sys.stderr)
        sys.exit(1)
