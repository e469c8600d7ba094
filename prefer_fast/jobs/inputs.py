"""From the paths that a user gives to the inputs of a job."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path

from prefer_fast import limits
from prefer_fast.encoders import embedding_files
from prefer_fast.encoders.embedding_files import EmbeddingsFile
from prefer_fast.errors import PreferError
from prefer_fast.images import IMAGE_SUFFIXES
from prefer_fast.images.archives import ARCHIVE_SUFFIXES, read_archive
from prefer_fast.images.find import find_files
from prefer_fast.jobs.steps import (
    Input,
    KeyType,
    Origin,
    Part,
    Plan,
    Step,
    picture_steps,
    version_of,
)
from prefer_fast.runtime.distributed import World
from prefer_fast.runtime.files import PathLike, read_text

TABLE_SUFFIXES = (".parquet", ".pq")
_CONTAINERS = (*ARCHIVE_SUFFIXES, *TABLE_SUFFIXES, *embedding_files.SUFFIXES)


class Files:
    key_type: KeyType = None
    has_pictures, has_embeddings = True, False

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self.rows: int | None = len(paths)

    def identify(self) -> object:
        return self.paths

    def parts(self, plan: Plan) -> list[Part]:
        def steps(start: int) -> Iterator[Step]:
            paths = self.paths[start : start + plan.pictures_a_step]
            return picture_steps(((Origin(path), path) for path in paths), None, plan)

        return [partial(steps, start) for start in range(0, len(self.paths), plan.pictures_a_step)]


class Archive:
    rows: int | None = None
    key_type: KeyType = str
    has_pictures, has_embeddings = True, False

    def __init__(self, path: Path) -> None:
        self.path = path

    def identify(self) -> object:
        return str(self.path)

    def parts(self, plan: Plan) -> list[Part]:
        def steps() -> Iterator[Step]:
            members, shard = read_archive(self.path), str(self.path)
            pictures = ((Origin(name, shard, key), image) for name, key, image in members)
            return picture_steps(pictures, version_of(self.path), plan)

        return [steps]


class OpenFile(ExitStack):
    """Holds one embeddings file open at a time, however many a job has."""

    _file: EmbeddingsFile | None = None

    def get(self, path: Path) -> EmbeddingsFile:
        if self._file is None or self._file.path != path:
            self._file = None
            self.close()
            self._file = self.enter_context(embedding_files.open_embeddings(path))
        return self._file


class StoredEmbeddings:
    key_type: KeyType = None
    has_pictures, has_embeddings = False, True

    def __init__(self, path: Path, opened: OpenFile) -> None:
        self.path, self._file = path, partial(opened.get, path)
        self.rows: int | None = len(self._file().rows)
        self._maker = self._file().maker

    def identify(self) -> object:
        return str(self.path), self.rows

    def parts(self, plan: Plan) -> list[Part]:
        def steps(rows: range) -> list[Step]:
            file, inputs = self._file(), [str(self.path), version, rows.start, rows.stop]
            return [Step([Origin(file.name(row)) for row in rows], file.batch(rows), inputs)]

        self._maker.check(plan.model)
        rows, size, version = range(self.rows or 0), plan.embeddings_a_step, version_of(self.path)
        return [partial(steps, rows[start : start + size]) for start in rows[::size]]


def find_inputs(
    paths: PathLike | Iterable[PathLike], path_list: PathLike | None, world: World
) -> list[str]:
    """The files behind the user's arguments. A path of `-` is a list on stdin."""
    found: list[str] = []
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not all(isinstance(path, str | os.PathLike) for path in given):
        raise PreferError("a job's inputs are paths; for images in memory, use predict_batches")
    for path in given:
        found += _read_list("-", world) if str(path) == "-" else _files_under(Path(path))
    if path_list is not None:
        found += _read_list(path_list, world)
    if not found:
        where = ", ".join(map(str, [*given, *filter(None, [path_list])]))
        raise PreferError(f"there are no images in {where}" if where else "give some images")
    return found


def _files_under(path: Path) -> list[str]:
    """A folder gives its pictures, or else its shards, or else its tables.

    img2dataset keeps a table of captions beside each shard.
    """
    if path.suffix.lower() in (".txt", ".lst") and path.is_file():
        raise PreferError(f"{path} is not an image; give a list of paths with --paths")
    for suffixes in (IMAGE_SUFFIXES, ARCHIVE_SUFFIXES, TABLE_SUFFIXES):
        if found := find_files(path, suffixes):
            return list(map(str, found))
    return []


def _read_list(source: PathLike, world: World) -> list[str]:
    """One path a line. A path that is not there gets an error row, like any unreadable file."""
    if str(source) == "-":  # the ranks share one stdin
        text = world.gather(os.fsdecode(sys.stdin.buffer.read()) if world.is_main else "")[0]
    else:
        limits.check_file_size(source, limits.MAX_PATH_LIST_BYTES)
        text = read_text(source)
    if "\0" in text:
        raise PreferError(f"the list in {source} must be UTF-8 text, with one path a line")
    lines = (line.rstrip("\r") for line in text.removeprefix("\ufeff").split("\n"))
    return [_unpadded(line) for line in lines if line.strip()]


def _unpadded(line: str) -> str:
    """Editors and spreadsheets add spaces and quotes, but a real name may have them too."""
    bare = line.strip().removeprefix('"').removesuffix('"')
    return line if bare == line or os.path.lexists(line) else bare


def open_inputs(
    files: Sequence[str], opened: OpenFile, column: str | None, key_column: str | None
) -> list[Input]:
    if (column or key_column) and not any(f.lower().endswith(TABLE_SUFFIXES) for f in files):
        raise PreferError("--column and --key-column describe a Parquet input, which is missing")
    inputs: list[Input] = []
    for are_containers, run in groupby(files, lambda file: file.lower().endswith(_CONTAINERS)):
        if not are_containers:
            inputs.append(Files(list(run)))
            continue
        for file in run:
            if file.lower().endswith(ARCHIVE_SUFFIXES):
                inputs.append(Archive(Path(file)))
            elif file.lower().endswith(TABLE_SUFFIXES):
                from prefer_fast.jobs.tables import Table  # pyarrow is slow to import

                inputs.append(Table(Path(file), column, key_column))
            else:
                inputs.append(StoredEmbeddings(Path(file), opened))
    return inputs
