"""Finding image files, and listing the images that a caller passed."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from prefer_fast.errors import PreferError
from prefer_fast.images.decode import IMAGE_SUFFIXES, ImageSource, is_pixel_array
from prefer_fast.runtime.files import PathLike

_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def find_images(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The named files, and the images under the named folders in order of name."""
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    found: list[Path] = []
    for path in given:
        try:
            is_folder = stat.S_ISDIR(path.stat().st_mode)
        except OSError as error:
            raise PreferError(f"cannot read {path}: {error.strerror}") from error
        found.extend(_walk(path, ()) if is_folder else [path])
    if not found:
        raise PreferError(f"there are no images in {', '.join(map(str, given)) or 'an empty list'}")
    return found


def as_image_list(images: Any) -> Sequence[ImageSource]:
    """Sources for `load_image` from one source, folders, an iterable or a [B, ...] batch."""
    if is_pixel_array(images):
        return list(images) if images.ndim == 4 else [images]
    single = isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable)
    sources = [images] if single else list(images)
    # A folder among files is left to fail: expanding it would shift the results after it.
    return find_images(sources) if sources and all(map(_is_folder, sources)) else sources


def _walk(folder: Path, ancestors: tuple[str, ...]) -> Iterator[Path]:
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
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        if _is_folder(entry.path) if entry.is_symlink() else entry.is_dir():
            yield from _walk(folder / entry.name, (*ancestors, real_path))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES) and _is_file_or_broken_link(entry):
            yield folder / entry.name


def _is_file_or_broken_link(entry: os.DirEntry[str]) -> bool:
    """A broken link deserves an error row. A pipe, linked to or not, would hang the run."""
    try:
        return stat.S_ISREG(entry.stat().st_mode) if entry.is_symlink() else entry.is_file()
    except OSError:
        return True


def _is_folder(source: ImageSource) -> bool:
    # Path.is_dir raises where it may not look, and takes "" for the working folder.
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)  # noqa: PTH112
