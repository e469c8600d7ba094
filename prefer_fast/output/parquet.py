"""Parquet files, written a row group at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from prefer_fast.output.row import Columns, Row

_VALUES_A_GROUP = 1 << 16
_GROUP_BYTES = 16 << 20


def image_fields(key_type: type[str] | type[int] | None) -> list[pa.Field]:
    """The columns that say which image a row is about."""
    path, key = pa.field("path", pa.string()), pa.int64() if key_type is int else pa.string()
    return [path, pa.field("shard", pa.string()), pa.field("key", key)] if key_type else [path]


def as_column(values: list[object], field: pa.Field) -> pa.Array:
    try:
        return pa.array(values, field.type)
    except UnicodeEncodeError:  # Parquet has no way to hold a file name's undecodable bytes
        return pa.array([_spelled_out(value) for value in values], field.type)


def _spelled_out(text: object) -> object:
    if not isinstance(text, str):
        return text
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def write_batches(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Small batches are gathered, as each row group costs memory until the file is closed."""
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        waiting, size = [], 0
        for batch in batches:
            waiting.append(batch)
            if (size := size + batch.nbytes) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(waiting))
                waiting, size = [], 0
        if waiting:
            writer.write_table(pa.Table.from_batches(waiting))


def write_parquet(rows: Iterator[Row], path: Path, columns: Columns) -> None:
    types = {"labels": pa.string(), "ids": pa.string()}
    lists = [pa.field(name, pa.list_(types.get(name, pa.float32()))) for name in columns.of_labels]
    schema = pa.schema([*image_fields(columns.key_type), *lists, pa.field("error", pa.string())])

    def batches() -> Iterator[pa.RecordBatch]:
        while some := list(islice(rows, max(1, _VALUES_A_GROUP // columns.top_k))):
            arrays = [as_column([getattr(row, f.name) for row in some], f) for f in schema]
            yield pa.record_batch(arrays, schema)

    write_batches(path, schema, batches())
