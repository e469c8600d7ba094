"""The one exception that means "the input is at fault", and how to read others'."""

import errno
import re

# From CUDA and its libraries, from torch's allocator on the host, and from mmap.
_FAILED_ALLOCATION = re.compile(
    r"out of memory|_ALLOC(ATION)?_FAILED|can't allocate memory|not enough memory"
    r"|Cannot allocate memory|bad_alloc"
)
_HOST_EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class PreferError(ValueError):
    """A mistake that the user can mend. The message is one line and names the cause."""


def first_line(error: BaseException) -> str:
    """What another library's exception says, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a plain RuntimeError for most failed allocations, so its words must tell."""
    return isinstance(error, MemoryError) or bool(_FAILED_ALLOCATION.search(first_line(error)))


def raise_if_host_failed(error: Exception) -> None:
    """That is no fault of a file's, so it must not be stored as the file's result."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in _HOST_EXHAUSTED:
        raise error
