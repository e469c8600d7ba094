"""Finding image files."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from prefer_fast.errors import PreferError
from prefer_fast.images.decode import IMAGE_SUFFIXES
from prefer_fast.runtime.files import PathLike

_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def find_images(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The named files, and the images under the named folders in order of name."""
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    found = [file for path in given for file in find_files(path, IMAGE_SUFFIXES)]
    if not found:
        raise PreferError(f"there are no images in {', '.join(map(str, given)) or 'an empty list'}")
    return found


def find_files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """A file itself, or a folder's files that have these suffixes."""
    try:
        is_a_folder = stat.S_ISDIR(path.stat().st_mode)
    except OSError as error:
        raise PreferError(f"cannot read {path}: {error.strerror}") from error
    return list(_walk(path, suffixes, ())) if is_a_folder else [path]


def is_listed_image(member: str) -> bool:
    """Whether searching would find this member of an archive, were it unpacked."""
    steps = (step for step in member.split("/") if step not in (".", ".."))
    return member.lower().endswith(IMAGE_SUFFIXES) and not any(map(_is_hidden, steps))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _walk(folder: Path, suffixes: tuple[str, ...], ancestors: tuple[str, ...]) -> Iterator[Path]:
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        return  # a link back up the tree
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield folder  # so that it gets an error row, like any unreadable file
        return
    for entry in entries:
        if _is_hidden(entry.name):
            continue
        if is_folder(entry.path) if entry.is_symlink() else entry.is_dir():
            yield from _walk(folder / entry.name, suffixes, (*ancestors, real_path))
        elif entry.name.lower().endswith(suffixes) and _is_file_or_broken_link(entry):
            yield folder / entry.name


def _is_file_or_broken_link(entry: os.DirEntry[str]) -> bool:
    """A broken link deserves an error row. A pipe, linked to or not, would hang the run."""
    try:
        return stat.S_ISREG(entry.stat().st_mode) if entry.is_symlink() else entry.is_file()
    except OSError:
        return True


def is_folder(source: object) -> bool:
    # Path.is_dir raises where it may not look, and takes "" for the working folder.
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)  # noqa: PTH112
