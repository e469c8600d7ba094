"""The one exception that means "the input is at fault", and how to read others'."""

import re

# From CUDA and its libraries, from torch's allocator on the host, and from mmap.
_FAILED_ALLOCATION = re.compile(
    r"out of memory|_ALLOC(ATION)?_FAILED|can't allocate memory|not enough memory"
    r"|Cannot allocate memory|bad_alloc"
)


class PreferError(ValueError):
    """A mistake that the user can mend. The message is one line and names the cause."""


def first_line(error: BaseException) -> str:
    """What another library's exception says, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a plain RuntimeError for most failed allocations, so its words must tell."""
    return isinstance(error, MemoryError) or bool(_FAILED_ALLOCATION.search(first_line(error)))
