"""The classifier file. docs/file-format.md describes it."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from prefer_fast import limits
from prefer_fast.classifier.file_blocks import describe_blocks
from prefer_fast.classifier.state import Contents
from prefer_fast.encoders import ModelIdentity
from prefer_fast.errors import PreferError, first_line
from prefer_fast.labels import Vocabulary
from prefer_fast.ops import PackedWeights, Rule
from prefer_fast.ops.packing import named_parts
from prefer_fast.prompts.templates import as_templates
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.tensor_file import (
    Format,
    TensorRecord,
    json_tensor,
    read_record,
    tensor_json,
    write_record,
)

FORMAT = Format("prefer-fast classifier", 2, limits.MAX_CLASSIFIER_BYTES)

# Above this share, dropping the zeros saves too little to pay for putting them back on loading.
_BITMAP_SHARE = 0.7
_ROWS_AT_ONCE = 4096
_SAME_SIZED_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def to_record(contents: Contents) -> TensorRecord:
    vocabulary, weights = contents.vocabulary, contents.weights
    tensors = _flatten("weights", weights)
    tensors |= {"counts": contents.counts, "centre": contents.centre}
    optional = {"plain_centre": contents.plain_centre, "offset": contents.offset}
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    if contents.spread is not None:
        tensors |= _flatten("spread", contents.spread)
    tensors["labels"] = json_tensor(vocabulary.to_json())
    model, rule = asdict(contents.model), asdict(contents.rule)
    return TensorRecord(tensors, {"model": model, "rule": rule, "templates": contents.templates})


def save(path: PathLike, contents: Contents) -> None:
    tensors, notes = to_record(contents)
    others = {name: tensor for name, tensor in tensors.items() if not name.startswith("weights.")}
    record = TensorRecord(others | stored_weights(contents), notes)
    write_record(path, FORMAT, record._replace(notes=notes | {"blocks": describe_blocks(record)}))


def stored_weights(contents: Contents) -> dict[str, Tensor]:
    """The weights in the form that a file holds."""
    weights = contents.weights
    tensors = _flatten("weights", weights)
    share = int(contents.counts.sum()) / math.prod(weights.shape)
    if weights.layout == "dense" and share <= _BITMAP_SHARE:
        tensors["bitmap"], tensors["kept"] = _drop_zeros(tensors.pop("weights.values"))
    return tensors


def load(path: PathLike) -> Contents:
    record = read_record(path, FORMAT)
    with refusing_invalid(path):
        return from_record(record, vocabulary_in(record.tensors["labels"]))


@contextmanager
def refusing_invalid(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise PreferError(f"{path} is not a valid classifier: {first_line(error)}") from error


def vocabulary_in(labels: Tensor) -> Vocabulary:
    return Vocabulary(**tensor_json(labels))


def from_record(record: TensorRecord, vocabulary: Vocabulary) -> Contents:
    tensors, notes = record
    model, templates = ModelIdentity.from_json(notes["model"]), notes["templates"]
    if not 1 <= model.channels <= limits.MAX_CHANNELS:
        raise PreferError(
            f"it has {model.channels:,} channels; the limit is {limits.MAX_CHANNELS:,}"
        )
    if "bitmap" in tensors:
        tensors["weights.values"] = _restore_zeros(
            tensors["bitmap"], tensors["kept"], len(vocabulary), model.channels
        )
    weights = _unflatten("weights", tensors, model.channels)
    spread = _unflatten("spread", tensors, model.channels) if "spread.values" in tensors else None
    counts, centre = tensors["counts"], tensors["centre"]
    classes = len(vocabulary)
    if (weights.shape[0], counts.shape, centre.shape) != (classes, (classes,), (model.channels,)):
        raise PreferError("its labels, weights, counts and centre differ in size")
    plain_centre, offset = tensors.get("plain_centre"), tensors.get("offset")
    for vector in (plain_centre, offset):
        if vector is not None and (vector.shape, vector.dtype) != (centre.shape, torch.float32):
            raise PreferError("its centres differ in size or type")
    templates = as_templates(list(templates)) if templates else templates
    optional = plain_centre, spread, offset
    rule = Rule(**notes["rule"])
    return Contents(vocabulary, model, rule, templates, weights, counts, centre.float(), *optional)


def _flatten(part: str, packed: PackedWeights) -> dict[str, Tensor]:
    return {f"{part}.{name}": tensor for name, tensor in named_parts(packed.stored).items()}


def _unflatten(part: str, tensors: dict[str, Tensor], channels: int) -> PackedWeights:
    own = {n.removeprefix(f"{part}."): t for n, t in tensors.items() if n.startswith(f"{part}.")}
    return PackedWeights.from_tensors(own, channels, owned=True)


def _as_integers(values: Tensor) -> np.ndarray:
    return values.view(_SAME_SIZED_INTEGER[values.element_size()]).numpy()


def _drop_zeros(values: Tensor) -> tuple[Tensor, Tensor]:
    """[C, F] -> a bit for each weight, uint8 [C, ceil(F / 8)], and the non-zero weights [n]."""
    bitmaps, kept = [], []
    for rows in map(_as_integers, values.split(_ROWS_AT_ONCE)):
        present = rows != 0
        bitmaps.append(np.packbits(present, axis=1))
        kept.append(rows.ravel()[np.flatnonzero(present)])
    bitmap, nonzero = (torch.from_numpy(np.concatenate(parts)) for parts in (bitmaps, kept))
    return bitmap, nonzero.view(values.dtype)


def _restore_zeros(bitmap: Tensor, kept: Tensor, classes: int, channels: int) -> Tensor:
    if bitmap.shape != (classes, math.ceil(channels / 8)):
        raise PreferError("its bitmap does not fit its labels")
    bitmaps = [bits.numpy() for bits in bitmap.split(_ROWS_AT_ONCE)]
    sizes = [int(np.bitwise_count(bits).sum()) for bits in bitmaps]
    if sum(sizes) != kept.numel():
        raise PreferError("its bitmap and its weights differ in number")
    # NumPy asks the system for huge pages, which are quicker to fill than torch's.
    values = np.zeros((classes, channels), _as_integers(kept).dtype)

    def restore(part: int, weights: Tensor) -> None:
        present = np.unpackbits(bitmaps[part], axis=1, count=channels).view(bool)
        rows = values[part * _ROWS_AT_ONCE : (part + 1) * _ROWS_AT_ONCE]
        rows.ravel()[np.flatnonzero(present)] = _as_integers(weights)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(restore, range(len(sizes)), kept.flatten().split(sizes)))
    return torch.from_numpy(values).view(kept.dtype)
