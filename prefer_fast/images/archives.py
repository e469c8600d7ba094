"""The pictures inside tar shards and zip archives, read in place and in their stored order."""

import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from prefer_fast import limits
from prefer_fast.errors import first_line, raise_if_host_failed
from prefer_fast.images.decode import Encoded, Unreadable
from prefer_fast.images.find import is_listed_image

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")

# WebDataset's rule: a sample's files share their name up to the first dot of its last part.
_EXTENSIONS = re.compile(r"\.[^/]*$")
_errors: Any = tarfile  # its type stubs leave out the kinds of HeaderError


class Member(NamedTuple):
    name: str  # ARCHIVE#MEMBER
    key: str | None  # None where the fault is the archive's own
    image: Encoded | Unreadable


def read_archive(path: Path) -> Iterator[Member]:
    """Damage ends no run: it becomes a member that cannot be read."""
    try:
        yield from _read_zip(path) if path.suffix.lower() == ".zip" else _read_tar(path)
    except Exception as error:  # tarfile, zipfile and each decompressor raise their own types
        raise_if_host_failed(error)
        yield _fault(path, first_line(error).rstrip(":"))


def _fault(path: Path, cause: str) -> Member:
    return Member(str(path), None, Unreadable(f"{path} is cut short or damaged: {cause}"))


def _member(name: str, key: str, size: int, read: Callable[[], bytes]) -> Member:
    try:
        limits.check_member_size(size)
        return Member(name, key, Encoded(read(), name))
    except Exception as error:
        raise_if_host_failed(error)
        return Member(name, key, Unreadable(f"cannot read {name}: {first_line(error)}"))


def _read_zip(path: Path) -> Iterator[Member]:
    def read(info: zipfile.ZipInfo) -> bytes:
        with archive.open(info) as file:
            return file.read(info.file_size)  # a bare read() would inflate whatever is there

    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if is_listed_image(name := info.filename):
                yield _member(f"{path}#{name}", name, info.file_size, partial(read, info))


class _WatchedHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end, and says nothing."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            info = super().fromtarfile(archive)
        except _errors.EOFHeaderError:  # a block of zeros
            archive.is_whole = True
            raise
        except (_errors.InvalidHeaderError, _errors.SubsequentHeaderError) as error:
            archive.is_whole, archive.has_gap = False, True
            raise _errors.InvalidHeaderError(error) from None  # the kind that it can skip
        archive.is_whole = False
        return info


def _read_tar(path: Path) -> Iterator[Member]:
    def read(info: tarfile.TarInfo) -> bytes:
        if not info.isfile():
            raise OSError("it is a link or a device, not a file")
        return archive.extractfile(info).read()

    archive: Any
    with tarfile.open(path, "r:*", tarinfo=_WatchedHeader) as archive:
        archive.ignore_zeros = True  # go on past a damaged header, and into a second archive
        while True:
            info = archive.next()
            archive.members.clear()  # or it keeps them all
            if vars(archive).pop("has_gap", False):
                yield _fault(path, "a member's header is unreadable")
            if info is None:
                break
            if not info.isdir() and is_listed_image(info.name):
                key = _EXTENSIONS.sub("", info.name)
                yield _member(f"{path}#{info.name}", key, info.size, partial(read, info))
        if not getattr(archive, "is_whole", False):
            yield _fault(path, "it has no end mark")
