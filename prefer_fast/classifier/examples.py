"""A user's own pictures, however they are given, as unit embeddings."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, Union

import numpy as np
import torch
from torch import Tensor

from prefer_fast.encoders import Encoder, ModelIdentity
from prefer_fast.encoders.embedding_files import SUFFIXES, as_embeddings, open_embeddings
from prefer_fast.errors import PreferError
from prefer_fast.images import Images, stream_images
from prefer_fast.ops.chunks import spans
from prefer_fast.ops.inputs import Array
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.progress import progress_bar

# What `Classifier.predict` takes, or floating-point embeddings [N, F], or a file of them.
Examples: TypeAlias = Union[Images, Array, PathLike]  # noqa: UP007 (`Images` is a string)

FEWEST_PICTURES = 16  # without labels

log = logging.getLogger("prefer_fast")


class Embedded(NamedTuple):
    embeddings: Tensor  # float32 [n, F] of unit length, on the CPU: those that did not fail
    usable: Tensor  # bool [N]: which of the given pictures those are


class Pictures:
    """Pictures that are counted at once, so that mistakes show before any is encoded."""

    def __init__(self, examples: Examples, model: ModelIdentity) -> None:
        self._sources: Sequence[Any] = []
        self._stored: Tensor | None = None
        if isinstance(examples, str | os.PathLike) and is_embeddings_file(examples):
            self._stored = read_embeddings(Path(examples), model)
        elif _holds_floats(examples):
            self._stored = as_embeddings(examples)
        else:
            self._sources = list(stream_images(examples).sources)
            if self._sources and all(map(_holds_floats, self._sources)):
                self._stored = _joined([as_embeddings(part) for part in self._sources])
        if self._stored is not None and self._stored.shape[1:] != (model.channels,):
            raise PreferError(
                f"the embeddings have shape {list(self._stored.shape)}, but this classifier takes "
                f"[N, {model.channels}]; were they made by another model?"
            )

    def __len__(self) -> int:
        return len(self._sources if self._stored is None else self._stored)

    def embed(self, encoder: Callable[[], Encoder], progress: bool) -> Embedded:
        """Pictures that fail are left out, with a warning. Only pixels need the `encoder`."""
        if not len(self):
            raise PreferError("there are no pictures")
        rows, cause = self._stored, "its embedding is zero or not finite"
        if rows is None:
            rows, errors = self._encode(encoder(), progress)
            cause = next(filter(None, errors), cause)
        rows = rows.to("cpu", torch.float32)
        # In float64, where no float32's square overflows or vanishes.
        lengths = torch.cat([part.double().norm(dim=1) for part in rows.split(4096)])
        usable = lengths.isfinite() & (lengths > 0)
        if not usable.any():
            raise PreferError(f"none of the pictures can be used; the first: {cause}")
        if failed := int((~usable).sum()):
            log.warning("%d of %d pictures are left out; the first: %s", failed, len(rows), cause)
        return Embedded(rows[usable].div_(lengths[usable, None].float()), usable)

    def _encode(self, encoder: Encoder, progress: bool) -> tuple[Tensor, list[str | None]]:
        parts, errors, steps = [], [], spans(len(self), encoder.images_a_step)
        with progress_bar("Encoding images", len(self), progress) as advance:
            for batch in encoder.embed_groups(self._sources[step] for step in steps):
                parts.append(batch.embeddings.cpu())
                errors += batch.errors
                advance(len(batch.errors))
        return torch.cat(parts), errors


def is_embeddings_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def read_embeddings(path: Path, model: ModelIdentity) -> Tensor:
    """All of a file's rows, [N, F]. What is learned from them stays, so its model must match."""
    with open_embeddings(path) as file:
        if file.maker.names_another(model):
            raise PreferError(f"{path} names the model {file.maker.model}, not {model}")
        file.maker.check(model)
        return file.batch(range(len(file.rows))).embeddings


def _joined(parts: list[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:
        raise PreferError("the embeddings differ in length; were some made by another model?")
    return torch.cat([part.cpu() for part in parts])


def _holds_floats(value: object) -> bool:
    """Pixels are integers, so floating-point numbers are embeddings."""
    if isinstance(value, Tensor):
        return value.is_floating_point()
    if isinstance(value, list) and value and isinstance(value[0], float | list):
        return True
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
