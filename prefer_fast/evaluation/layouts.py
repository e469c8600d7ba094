"""Each image's class and domain, from the folders that it lies in."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from prefer_fast import limits
from prefer_fast.errors import PreferError
from prefer_fast.evaluation.settings import Split
from prefer_fast.images import find_images
from prefer_fast.labels import quote_some
from prefer_fast.runtime.files import read_text

_SPLITS = {
    **dict.fromkeys(("val", "valid", "validation", "crossval"), "val"),
    **{name: name for name in ("train", "test", "full")},
}
_WRAPPERS = ("images", "kfold")
_NOT_DOMAINS = {*_SPLITS, *_WRAPPERS}
_LIST_NAME = re.compile(r".+_(train|val|crossval|test)(?:_kfold)?\.txt")
_LIST_LINE = re.compile(r"(.+/.+?)\s+(\d+)")


class Listing(NamedTuple):
    """One entry for each image in each of the first three."""

    paths: list[str]
    classes: list[str]
    domains: list[str]
    notes: list[str]


def list_images(data: Path, split: Split) -> Listing:
    """The images under a folder, or those that its list files name, or those of one list file."""
    if data.is_file() and data.suffix.lower() != ".txt":
        raise PreferError(f"{data} is not a folder, a .txt list of images or an embeddings file")
    data = data.resolve()
    lists = [data] if data.is_file() else _list_files(data, split)
    if not lists:
        return arrange(list(map(str, find_images(data))), split)
    named = {path: _read_list(path) for path in lists}
    if not any(named.values()):
        raise PreferError(f"cannot find the images that {lists[0]} names, beside it or above it")
    # PACS's test lists repeat its other lists.
    listing = arrange(sorted({path for paths in named.values() for path in paths}), "all")
    for wanted, note in ((True, "Read from"), (False, "No images were found for")):
        if names := [path.name for path, paths in named.items() if bool(paths) == wanted]:
            listing.notes.append(f"{note} {quote_some(names, 3)}.")
    return listing


def arrange(paths: Sequence[str], split: Split) -> Listing:
    """Sort out paths that end in `[domain/][split/]class/file`."""
    folders = [os.path.dirname(path) for path in paths]  # noqa: PTH120 (Path is slow in bulk)
    places = _places({folder: Path(folder).absolute().parts for folder in folders})
    splits: dict[str, set[str | None]] = {}
    for place in places.values():
        splits.setdefault(place.domain, set()).add(place.split)
    kept = [
        (path, place)
        for path, place in zip(paths, map(places.__getitem__, folders), strict=True)
        if _is_wanted(place.split, split, splits[place.domain])
    ]
    if not kept:
        raise PreferError(f"there is no {split} split, as a folder or a list file")
    classes, domains = [place.name for _, place in kept], [place.domain for _, place in kept]
    return Listing([path for path, _ in kept], classes, domains, [])


class _Place(NamedTuple):
    name: str
    domain: str
    split: str | None


def _places(folders: dict[str, tuple[str, ...]]) -> dict[str, _Place]:
    # The last folder is the class whatever its name: DomainNet has a class called train.
    above = {folder: parts[:-1] for folder, parts in folders.items()}
    shared = list(Path(os.path.commonpath([Path(*parts) for parts in above.values()])).parts)
    while shared and shared[-1].lower() in _NOT_DOMAINS:
        shared.pop()
    places, depths = {}, {}
    for folder, parts in above.items():
        own = parts[len(shared) :]
        domain = [part for part in own if part.lower() not in _NOT_DOMAINS]
        split = next((_SPLITS[part.lower()] for part in own if part.lower() in _SPLITS), None)
        places[folder] = _Place(folders[folder][-1], "/".join(domain or shared[-1:]), split)
        depths[len(domain)] = folder
    if len(depths) > 1:
        first, second, *_ = depths.values()
        raise PreferError(
            f"{first} and {second} hold images at different depths; "
            "arrange them all as DOMAIN/CLASS/ or all as CLASS/"
        )
    return places


def _is_wanted(split: str | None, asked: Split, present: set[str | None]) -> bool:
    if asked != "all":
        return split == asked
    # VLCS's `full` holds copies of images in its other splits.
    if "full" in present:
        return (split == "full") != ("train" in present)
    return True


def _list_files(folder: Path, split: Split) -> list[Path]:
    candidates = sorted([*folder.glob("*.txt"), *folder.glob("splits/*.txt")])
    return [
        path
        for path in candidates
        if (match := _LIST_NAME.fullmatch(path.name)) and split in ("all", _SPLITS[match[1]])
    ]


def _read_list(path: Path) -> list[str]:
    """The paths in lines of `domain/class/file number`; none if their folders are not there."""
    limits.check_file_size(path, limits.MAX_LABEL_FILE_BYTES)
    images: list[str] = []
    numbers: dict[str, str] = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        match = _LIST_LINE.fullmatch(line.strip())
        if not match:
            raise PreferError(f"{path}, line {line_number}: expected DOMAIN/CLASS/FILE NUMBER")
        folder = match[1].rpartition("/")[0]
        if numbers.setdefault(folder, match[2]) != match[2]:
            raise PreferError(
                f"{path}, line {line_number}: {folder} holds several classes; each needs a folder"
            )
        images.append(match[1])
    for base in (path.parent, path.parent.parent):
        for root in (base, *(base / wrapper for wrapper in _WRAPPERS)):
            if any((root / folder).is_dir() for folder in numbers):
                return [os.path.join(root, image) for image in images]  # noqa: PTH118
    return []
