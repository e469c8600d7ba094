"""Image embeddings from memory and from .npy, .npz and .safetensors files, read in pieces."""

import json
import logging
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from prefer_fast.encoders import ImageBatch, ModelIdentity
from prefer_fast.errors import PreferError, first_line
from prefer_fast.labels import quote_some
from prefer_fast.runtime.files import atomic_path
from prefer_fast.runtime.tensor_file import json_tensor, tensor_json, write_safetensors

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


@dataclass
class EmbeddingsFile:
    """`rows` [N, F] is mapped from disk. The rest is there only if the writer recorded it."""

    path: Path
    rows: Any
    paths: Sequence[str] | None = None
    errors: dict[str, str] = field(default_factory=dict)  # by row number
    model: str | None = None
    identity: ModelIdentity | None = None

    def __post_init__(self) -> None:
        if self.rows.ndim == 1:
            self.rows = self.rows[None]
        if self.rows.ndim != 2:
            raise PreferError(f"expected embeddings [N, F]; got {list(self.rows.shape)}")
        as_embeddings(self.rows[:0])  # refuses integers and text
        if self.paths is not None and len(self.paths) != len(self.rows):
            raise PreferError(f"it has {len(self.paths):,} paths for {len(self.rows):,} embeddings")

    def name(self, row: int) -> str:
        return f"{self.path}#{row}" if self.paths is None else str(self.paths[row])

    def batch(self, rows: range) -> ImageBatch:
        errors = [self.errors.get(str(row)) for row in rows]
        return ImageBatch(as_embeddings(self.rows[rows.start : rows.stop]), errors)

    def check_model(self, model: ModelIdentity) -> None:
        if self.rows.shape[1] != model.channels:
            raise PreferError(
                f"{self.path} has {self.rows.shape[1]} channels, but {model} has {model.channels}"
            )
        if self.identity and (difference := self.identity.difference(model)):
            raise PreferError(
                f"{self.path} was made by {self.identity}, not with the {difference} of {model}"
            )
        if self.model and not self.identity and self.model not in str(model):
            log.warning(
                "%s names the model %s, but the classifier's is %s", self.path, self.model, model
            )


@contextmanager
def open_embeddings(path: Path) -> Iterator[EmbeddingsFile]:
    if not path.is_file():
        raise PreferError(f"cannot read {path}: there is no such file")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            file = _read(path, Path(scratch))
        except MemoryError:
            raise
        except Exception as error:  # zipfile, NumPy and json raise many types on a damaged file
            raise PreferError(f"cannot read embeddings from {path}: {first_line(error)}") from error
        yield file


def _read(path: Path, scratch: Path) -> EmbeddingsFile:
    if path.suffix.lower() == ".npy":
        return EmbeddingsFile(path, np.lib.format.open_memmap(path, mode="r"))
    arrays: dict[str, Any]
    if path.suffix.lower() == ".npz":
        # NumPy cannot map an array inside an archive, so each is unpacked and then mapped.
        with zipfile.ZipFile(path) as archive:
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            main = _embeddings_key(names)
            arrays = {
                name: np.lib.format.open_memmap(archive.extract(f"{name}.npy", scratch), mode="r")
                for name in {main, "paths", "model", "notes"} & set(names)
            }
        paths = arrays.get("paths")
        texts = {name: str(arrays[name][()]) for name in ("model", "notes") if name in arrays}
    else:
        with safe_open(path, "pt") as file:
            arrays, texts = file.get_tensors(), file.metadata() or {}
        main = _embeddings_key(list(arrays))
        paths = tensor_json(arrays["paths"]) if "paths" in arrays else None
    # Another program's file may have notes of its own.
    notes = json.loads(texts["notes"]) if texts.get("notes", "").startswith('{"identity"') else {}
    identity = ModelIdentity.from_json(notes["identity"]) if "identity" in notes else None
    errors = {row: str(cause) for row, cause in notes.get("errors", {}).items()}
    return EmbeddingsFile(path, arrays[main], paths, errors, texts.get("model"), identity)


def _embeddings_key(names: list[str]) -> str:
    if "embeddings" in names or len(names) == 1:
        return "embeddings" if "embeddings" in names else names[0]
    others = f"only {quote_some(names)}" if names else "nor any other"
    raise PreferError(f"it has no array named embeddings, {others}")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise PreferError(f"{path} must end in one of {', '.join(SUFFIXES)}")


def write_embeddings(
    path: Path,
    batches: Iterable[ImageBatch],
    paths: list[str],
    model: ModelIdentity,
    scratch: Path | None,
) -> dict[int, str]:
    """Stream float32 [N, F] to a file, and return the errors by row."""
    check_suffix(path)
    errors: dict[int, str] = {}
    with tempfile.TemporaryFile(dir=scratch) as spool:
        start = 0
        for embeddings, causes in batches:
            spool.write(embeddings.cpu().numpy().tobytes())
            errors |= {row: cause for row, cause in enumerate(causes, start) if cause}
            start += len(causes)
        spool.flush()
        rows = np.memmap(spool, np.float32, "c", shape=(len(paths), model.channels))
        notes = json.dumps({"identity": asdict(model), "errors": errors})
        if path.suffix.lower() == ".safetensors":
            tensors = {"embeddings": torch.from_numpy(rows), "paths": json_tensor(paths)}
            write_safetensors(path, tensors, {"model": str(model), "notes": notes}, scratch)
        else:
            with atomic_path(path, scratch) as draft, draft.open("wb") as file:
                if path.suffix.lower() == ".npy":
                    np.save(file, rows)
                else:
                    np.savez(file, embeddings=rows, paths=paths, model=str(model), notes=notes)
    return errors
