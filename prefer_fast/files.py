"""Reading text, and writing files so that a crash never leaves half of one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefer_fast.errors import PreferError

PathLike = str | os.PathLike[str]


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


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A path to write to, with the same suffix, that replaces `path` if the block succeeds."""
    check_writable(path)
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)  # a device or a pipe must be written to, never replaced
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.draft{target.suffix}")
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
