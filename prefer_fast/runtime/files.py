"""Reading text, and writing files so that a crash never leaves half of one."""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType

from prefer_fast.errors import PreferError

PathLike = str | os.PathLike[str]

# Where a running job keeps its output's draft, so that the next run clears what a kill leaves.
DRAFT_FOLDERS: ContextVar[Mapping[Path, Path]] = ContextVar("drafts", default=MappingProxyType({}))


def read_text(path: PathLike) -> str:
    """The file's text, less any byte-order mark, with every line ending as a newline."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PreferError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise PreferError(f"cannot read {path}: {error.strerror}") from error


def check_writable(path: PathLike) -> None:
    """Refuse a destination now, rather than after the long work that would fill it."""
    target = Path(path)
    if target.is_dir():
        raise PreferError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise PreferError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PreferError(f"cannot write {path}: permission denied")


def is_stream(path: PathLike) -> bool:
    """Whether this is a device or a pipe, which must be written to and never replaced."""
    # /dev/stdout looks like a plain file when the shell has redirected it to one.
    descriptor = str(Path(path).parent) in ("/dev", "/dev/fd", "/proc/self/fd")
    return Path(path).exists() and (descriptor or not Path(path).is_file())


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A path to write to, with the same suffix, that replaces `path` if the block succeeds."""
    check_writable(path)
    if is_stream(path):
        yield Path(path)
        return
    target = Path(path).resolve()
    folder = DRAFT_FOLDERS.get().get(target, target.parent)
    draft = folder / f".{secrets.token_hex(8)}.draft{target.suffix}"
    try:
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def lock(descriptor: int, output: PathLike) -> None:
    """Refuse to go on if another run holds this open file or folder. Closing it lets go."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PreferError(f"another run is writing {output}") from None
        except OSError:
            pass  # some network file systems have no locks
