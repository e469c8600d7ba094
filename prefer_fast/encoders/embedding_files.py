"""Image embeddings from memory and from .npy, .npz and .safetensors files, read in pieces."""

import json
import logging
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import InitVar, asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from prefer_fast.encoders import ImageBatch, ModelIdentity
from prefer_fast.errors import PreferError, first_line, raise_if_host_failed
from prefer_fast.labels import quote_some
from prefer_fast.runtime.files import atomic_path
from prefer_fast.runtime.tensor_file import json_tensor, tensor_json, write_safetensors

Result = TypeVar("Result")

SUFFIXES = (".npy", ".npz", ".safetensors")

log = logging.getLogger("prefer_fast")


def as_embeddings(values: Any) -> Tensor:
    """Floating-point [B, F] from a tensor, an array or nested lists; [F] is one image."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise PreferError(f"embeddings must form a matrix: {first_line(error)}") from error
        if array.dtype.kind != "f":
            raise PreferError(f"embeddings must be floating-point numbers, not {array.dtype}")
        values = torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
    if not values.is_floating_point():
        raise PreferError(f"embeddings must be floating-point numbers, not {values.dtype}")
    return values.detach()[None] if values.ndim == 1 else values.detach()


class Maker(NamedTuple):
    """What a file of embeddings says of the model that made it."""

    path: Path
    channels: int
    model: str | None = None
    identity: ModelIdentity | None = None

    @classmethod
    def read(cls, path: Path, channels: int, texts: Mapping[str, str]) -> "Maker":
        notes = _our_notes(texts)
        identity = ModelIdentity.from_json(notes["identity"]) if notes else None
        return cls(path, channels, texts.get("model"), identity)

    def names_another(self, model: ModelIdentity) -> bool:
        """Another program's file has only a name to go by."""
        return bool(
            self.model and model.name and not self.identity and self.model not in model.name
        )

    def check(self, model: ModelIdentity) -> None:
        if self.channels != model.channels:
            raise PreferError(
                f"{self.path} has {self.channels} channels, but {model} has {model.channels}"
            )
        if self.identity and (difference := self.identity.difference(model)):
            raise PreferError(
                f"{self.path} was made by {self.identity}, not with the {difference} of {model}"
            )
        if self.names_another(model):
            log.warning(
                "%s names the model %s, but the classifier's is %s", self.path, self.model, model
            )


def describe_maker(model: ModelIdentity, errors: Mapping[int, str]) -> dict[str, str]:
    """The texts that `Maker.read` reads."""
    return {"model": str(model), "notes": json.dumps({"identity": asdict(model), "errors": errors})}


def _our_notes(texts: Mapping[str, str]) -> dict[str, Any]:
    """Another program's file may have notes of its own."""
    return json.loads(texts["notes"]) if texts.get("notes", "").startswith('{"identity"') else {}


@dataclass
class EmbeddingsFile:
    """`rows` [N, F] is mapped from disk. The rest is there only if the writer recorded it."""

    path: Path
    rows: Any
    paths: Sequence[str] | None = None
    errors: dict[str, str] = field(default_factory=dict)  # by row number
    texts: InitVar[Mapping[str, str] | None] = None

    def __post_init__(self, texts: Mapping[str, str] | None) -> None:
        if self.rows.ndim == 1:
            self.rows = self.rows[None]
        if self.rows.ndim != 2:
            raise PreferError(f"expected embeddings [N, F]; got {list(self.rows.shape)}")
        as_embeddings(self.rows[:0])  # refuses integers and text
        if self.paths is not None and len(self.paths) != len(self.rows):
            raise PreferError(f"it has {len(self.paths):,} paths for {len(self.rows):,} embeddings")
        self.maker = Maker.read(self.path, self.rows.shape[1], texts or {})

    def name(self, row: int) -> str:
        return f"{self.path}#{row}" if self.paths is None else str(self.paths[row])

    def batch(self, rows: range) -> ImageBatch:
        errors = [self.errors.get(str(row)) for row in rows]
        return ImageBatch(as_embeddings(self.rows[rows.start : rows.stop]), errors)


def open_embeddings(path: Path) -> AbstractContextManager[EmbeddingsFile]:
    def read(rows: Any, paths: Any, texts: dict[str, str]) -> EmbeddingsFile:
        errors = {row: str(cause) for row, cause in _our_notes(texts).get("errors", {}).items()}
        return EmbeddingsFile(path, rows, paths, errors, texts)

    return _opened(path, "embeddings", read)


def mapped_array(path: Path, name: str) -> AbstractContextManager[Any]:
    """A file's only array, or the one of this name."""
    return _opened(path, name, lambda array, *_: array)


@contextmanager
def _opened(path: Path, name: str, make: Callable[..., Result]) -> Iterator[Result]:
    if not path.is_file():
        raise PreferError(f"cannot read {path}: there is no such file")
    if path.suffix.lower() not in SUFFIXES:
        raise PreferError(f"{path} must end in one of {', '.join(SUFFIXES)}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            result = make(*_read(path, name, Path(scratch)))
        except Exception as error:  # zipfile, NumPy and json raise many types on a damaged file
            raise_if_host_failed(error)
            raise PreferError(f"cannot read embeddings from {path}: {first_line(error)}") from error
        yield result


def _read(path: Path, name: str, scratch: Path) -> tuple[Any, Any, dict[str, str]]:
    """The named array, and any paths and texts beside it."""
    if path.suffix.lower() == ".npy":
        return np.lib.format.open_memmap(path, mode="r"), None, {}
    if path.suffix.lower() == ".safetensors":
        with safe_open(path, "pt") as file:
            tensors, texts = file.get_tensors(), file.metadata() or {}
        paths = tensor_json(tensors["paths"]) if "paths" in tensors else None
        return tensors[_main_key(list(tensors), name)], paths, texts
    # NumPy cannot map an array inside an archive, so each is unpacked and then mapped.
    with zipfile.ZipFile(path) as archive:
        keys = [key[:-4] for key in archive.namelist() if key.endswith(".npy")]
        main = _main_key(keys, name)
        arrays = {
            key: np.lib.format.open_memmap(archive.extract(f"{key}.npy", scratch), mode="r")
            for key in {main, "paths", "model", "notes"} & set(keys)
        }
    texts = {key: str(arrays[key][()]) for key in ("model", "notes") if key in arrays}
    return arrays[main], arrays.get("paths"), texts


def _main_key(keys: list[str], name: str) -> str:
    if name in keys or len(keys) == 1:
        return name if name in keys else keys[0]
    others = f"only {quote_some(keys)}" if keys else "nor any other"
    raise PreferError(f"it has no array named {name}, {others}")


def write_embeddings(
    path: Path, batches: Iterable[tuple[list[str], ImageBatch]], model: ModelIdentity
) -> None:
    """Stream float32 [N, F] to a file with one of `SUFFIXES`, from paths and their embeddings."""
    paths: list[str] = []
    errors: dict[int, str] = {}
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for names, (embeddings, causes) in batches:
            spool.write(embeddings.numpy().tobytes())
            errors |= {row: cause for row, cause in enumerate(causes, len(paths)) if cause}
            paths += names
        spool.flush()
        rows = np.memmap(spool, np.float32, "c", shape=(len(paths), model.channels))
        texts: dict[str, Any] = describe_maker(model, errors)
        if path.suffix.lower() == ".safetensors":
            tensors = {"embeddings": torch.from_numpy(rows), "paths": json_tensor(paths)}
            write_safetensors(path, tensors, texts)
        else:
            with atomic_path(path) as draft, draft.open("wb") as file:
                if path.suffix.lower() == ".npy":
                    np.save(file, rows)
                else:
                    np.savez(file, embeddings=rows, paths=paths, **texts)
