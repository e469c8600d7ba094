"""A safetensors file with a JSON header, a format version and a checksum over all of it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from prefer_fast.errors import PreferError, first_line
from prefer_fast.runtime.files import PathLike, atomic_path, is_stream

_KEY = "prefer_fast"


class TensorRecord(NamedTuple):
    """CPU tensors, and whatever else JSON can hold."""

    tensors: dict[str, Tensor]
    notes: dict[str, Any]


class Format(NamedTuple):
    name: str
    version: int
    most_bytes: int


def json_tensor(value: object) -> Tensor:
    """JSON as uint8 [n], for lists too long for a safetensors header."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def tensor_json(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


def content_hash(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def checksum(tensors: dict[str, Tensor], header: str) -> str:
    digest = xxhash.xxh3_128(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_record(path: PathLike, kind: Format, record: TensorRecord) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in record.tensors.items()}
    header = json.dumps({"format": kind.name, "version": kind.version, **record.notes})
    metadata = {_KEY: f"{checksum(tensors, header)} {header}"}
    write_safetensors(path, tensors, metadata)


def write_safetensors(path: PathLike, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    if is_stream(path):  # safetensors would put a file in its place
        raise PreferError(f"cannot write {path}: it is not a regular file")
    try:
        with atomic_path(path) as draft:
            save_file(tensors, draft, metadata)
    except SafetensorError as error:
        raise PreferError(f"cannot write {path}: {first_line(error)}") from error


def read_record(path: PathLike, kind: Format) -> TensorRecord:
    """What `write_record` wrote, in memory of its own. Anything else is refused."""
    # Read, not mapped: a mapped file that is overwritten later would change the weights.
    with open_record(path, kind, "pread") as (file, notes, stamp):
        tensors = file.get_tensors()
    expected, _, header = stamp.partition(" ")
    if checksum(tensors, header) != expected:
        raise PreferError(f"{path} is damaged: its checksum does not match")
    return TensorRecord(tensors, notes)


@contextmanager
def open_record(
    path: PathLike, kind: Format, backend: Literal["mmap", "pread"]
) -> Iterator[tuple[Any, dict[str, Any], str]]:
    """The open file, its notes, and its checksum and header as text. Nothing is verified yet."""
    if not Path(path).is_file():
        raise PreferError(f"cannot read {path}: there is no such file")
    if Path(path).stat().st_size > kind.most_bytes:
        raise PreferError(
            f"{path} is past the limit of {kind.most_bytes:,} bytes for a {kind.name}"
        )
    try:
        with safe_open(path, "pt", backend=backend) as file:
            stamp = (file.metadata() or {}).get(_KEY, "")
            yield file, _parse_header(stamp.partition(" ")[2], kind, path), stamp
    except (SafetensorError, OSError) as error:
        raise PreferError(
            f"{path} is damaged, or not a {kind.name}: {first_line(error)}"
        ) from error


def _parse_header(header: str, kind: Format, path: PathLike) -> dict[str, Any]:
    try:
        notes = json.loads(header)
    except (ValueError, RecursionError):
        notes = None
    if not isinstance(notes, dict) or notes.pop("format", None) != kind.name:
        raise PreferError(f"{path} is damaged, or not a {kind.name}")
    version = notes.pop("version", None)
    if isinstance(version, int) and version > kind.version:
        raise PreferError(
            f"{path} has the newer format version {version}, and this prefer-fast reads version "
            f"{kind.version}; upgrade prefer-fast"
        )
    return notes
