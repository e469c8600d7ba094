"""Parquet tables with a column of images, paths or embeddings, read a row group at a time."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prefer_fast.encoders import ImageBatch
from prefer_fast.encoders.embedding_files import Maker
from prefer_fast.errors import PreferError, first_line, raise_if_host_failed
from prefer_fast.images.decode import Encoded, ImageSource, Unreadable
from prefer_fast.images.streams import detached
from prefer_fast.jobs.steps import KeyType, Origin, Part, Plan, Step, picture_steps, version_of
from prefer_fast.labels import quote_some

Kind = Literal["images", "embeddings", "paths"]

_PICTURES_A_READ = 64
_OUR_NOTES = (b"model", b"notes")
_PATH_HEADING = re.compile(r"((image|img|file)[_ ]?)?(path|file|file_?name|image)s?", re.IGNORECASE)


class Table:
    """A file that cannot be opened is one error row, as a cut shard is."""

    def __init__(self, path: Path, column: str | None, key_column: str | None) -> None:
        self.path, self._key_column = path, key_column
        self.rows: int | None = 1
        self.key_type: KeyType = int
        self.has_pictures = self.has_embeddings = False
        self._fault, self._column = None, ""
        try:
            with pq.ParquetFile(path) as file:
                schema, metadata = file.schema_arrow, file.metadata
        except (OSError, pa.ArrowInvalid) as error:
            raise_if_host_failed(error)
            self._fault = f"{path} is cut short or damaged: {first_line(error)}"
            return
        self.rows = metadata.num_rows
        self._sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        self._column, self._kind = self._pick(schema, column)
        self.has_embeddings = self._kind == "embeddings"
        self.has_pictures = not self.has_embeddings
        notes = (schema.metadata or {}).items()
        self._notes = {key.decode(): text.decode() for key, text in notes if key in _OUR_NOTES}
        # What `embed` wrote already says which image each row is about.
        ours = Maker.read(path, 0, self._notes).identity is not None and not key_column
        self._carried = [n for n in (*Origin._fields, "error") if ours and n in schema.names]
        if ours and "key" not in self._carried:
            self.key_type = None
        elif key := "key" if ours else key_column:
            self.key_type = int if pa.types.is_signed_integer(self._type(schema, key)) else str

    def _type(self, schema: pa.Schema, column: str) -> pa.DataType:
        if schema.names.count(column) != 1:
            raise PreferError(
                f"{self.path} has no column {column!r}, only {quote_some(schema.names, 20)}"
            )
        return schema.field(column).type

    def _pick(self, schema: pa.Schema, column: str | None) -> tuple[str, Kind]:
        if column is not None:
            if kind := _kind_of(self._type(schema, column)):
                return column, kind
            raise PreferError(f"{column!r} in {self.path} holds no images, paths or embeddings")
        kinds = {field.name: kind for field in schema if (kind := _kind_of(field.type))}
        found = [name for name, kind in kinds.items() if kind != "paths"]
        found = found or list(filter(_PATH_HEADING.fullmatch, kinds))
        if len(found) != 1:
            raise PreferError(
                f"cannot tell which of {quote_some(found or schema.names, 20)} in {self.path} "
                "holds the images, paths or embeddings; give it as --column"
            )
        return found[0], kinds[found[0]]

    def identify(self) -> object:
        return str(self.path), self.rows

    def parts(self, plan: Plan) -> list[Part]:
        if self._fault:
            whole = Origin(str(self.path), str(self.path))
            return [partial(self._failed, [whole], self._fault, plan)]
        if self._kind == "embeddings":
            width = self._width() or plan.model.channels
            Maker.read(self.path, width, self._notes).check(plan.model)
        starts = np.cumsum([0, *self._sizes]).tolist()
        return [
            partial(self._steps, group, range(starts[group], starts[group + 1]), plan)
            for group in range(len(self._sizes))
        ]

    def _open(self) -> pq.ParquetFile:
        """With a buffer, a large row group is read a page at a time."""
        footer = _footer(self.path, version_of(self.path))
        return pq.ParquetFile(self.path, metadata=footer, buffer_size=1 << 20, pre_buffer=False)

    def _width(self) -> int | None:
        """Of the first embeddings. Their row group's damage is reported when its turn comes."""
        try:
            with self._open() as file:
                for batch in file.iter_batches(_PICTURES_A_READ, columns=[self._column]):
                    return pc.max(pc.list_value_length(batch.column(0))).as_py()
        except (OSError, pa.ArrowInvalid):
            pass
        return None

    def _place(self) -> object:
        return [str(self.path), version_of(self.path), self._column]

    def _failed(self, origins: list[Origin], cause: str, plan: Plan) -> Iterator[Step]:
        return picture_steps(((one, Unreadable(cause)) for one in origins), self._place(), plan)

    def _steps(self, group: int, rows: range, plan: Plan) -> Iterator[Step]:
        unread, fault = rows, ""

        def batches() -> Iterator[tuple[list[Origin], pa.RecordBatch]]:
            nonlocal unread, fault
            size = _PICTURES_A_READ if self.has_pictures else plan.embeddings_a_step
            columns = list({self._column, self._key_column or self._column, *self._carried})
            try:
                with self._open() as file:
                    for batch in file.iter_batches(size, [group], columns, use_threads=False):
                        own, unread = unread[: len(batch)], unread[len(batch) :]
                        yield self._origins(batch, own), batch
            except (OSError, pa.ArrowInvalid) as error:
                raise_if_host_failed(error)
                fault = first_line(error)

        if self.has_pictures:
            pictures = (
                one for origins, batch in batches() for one in self._pictures(origins, batch)
            )
            yield from picture_steps(pictures, self._place(), plan)
        else:
            for origins, batch in batches():
                inputs = [self._place(), unread.start, len(origins)]
                yield Step(origins, self._embeddings(batch, plan), inputs)
        lost = [Origin(f"{self.path}#{row}", str(self.path)) for row in unread]
        yield from self._failed(lost, f"a row group of {self.path} is damaged: {fault}", plan)

    def _origins(self, batch: pa.RecordBatch, rows: range) -> list[Origin]:
        if self._carried:
            fields = [batch[name].to_pylist() for name in Origin._fields if name in self._carried]
            return list(map(Origin, *fields))
        keys: Any = rows if self._key_column is None else batch[self._key_column].to_pylist()
        if self.key_type is str:
            keys = [None if key is None else str(key) for key in keys]
        shard = str(self.path)
        return [Origin(f"{shard}#{row}", shard, key) for row, key in zip(rows, keys, strict=True)]

    def _pictures(
        self, origins: list[Origin], batch: pa.RecordBatch
    ) -> Iterator[tuple[Origin, ImageSource]]:
        for origin, value in zip(origins, batch[self._column].to_pylist(), strict=True):
            source = detached(value) if value else Unreadable(f"{origin.path} is empty")
            if isinstance(source, Encoded):
                source = Encoded(source.data, origin.path)
            yield origin._replace(path=source) if isinstance(source, str) else origin, source

    def _embeddings(self, batch: pa.RecordBatch, plan: Plan) -> ImageBatch:
        lists, channels = batch[self._column], plan.model.channels
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        fits = lengths == channels
        values = lists.filter(fits).flatten().to_numpy(zero_copy_only=False)
        stored = batch["error"].to_pylist() if "error" in self._carried else [None] * len(batch)
        result = plan.no_embeddings(stored)
        result.embeddings.numpy()[fits] = values.reshape(-1, channels)
        for row in np.flatnonzero(~fits):
            stored[row] = (
                stored[row] or f"the embedding has {lengths[row]} channels, not {channels}"
            )
        return result


@lru_cache(1)
def _footer(path: Path, version: object) -> pq.FileMetaData:
    """Parsing it again for each of thousands of row groups would take quadratic time."""
    return pq.read_metadata(path)


def _kind_of(column: pa.DataType) -> Kind | None:
    types = pa.types
    column = column.value_type if types.is_dictionary(column) else column
    if types.is_struct(column):
        return "images" if "bytes" in (field.name for field in column) else None
    if types.is_binary(column) or types.is_large_binary(column) or types.is_binary_view(column):
        return "images"
    if types.is_string(column) or types.is_large_string(column) or types.is_string_view(column):
        return "paths"
    is_list = (
        types.is_list(column) or types.is_large_list(column) or types.is_fixed_size_list(column)
    )
    return "embeddings" if is_list and types.is_floating(column.value_type) else None
