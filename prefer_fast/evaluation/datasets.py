"""Labelled images, from folders, list files or an embeddings file, and then their embeddings."""

import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as nnf
from torch import Tensor

from prefer_fast.choices import check_choice
from prefer_fast.encoders import Encoder, ImageBatch
from prefer_fast.encoders.embedding_files import SUFFIXES, EmbeddingsFile, open_embeddings
from prefer_fast.errors import PreferError, first_line
from prefer_fast.evaluation.benchmarks import Benchmark, recognise
from prefer_fast.evaluation.cache import embed_cached
from prefer_fast.evaluation.labelling import Labelling
from prefer_fast.evaluation.layouts import arrange, list_images
from prefer_fast.evaluation.settings import Settings, Split
from prefer_fast.labels import Labels, Vocabulary, as_vocabulary
from prefer_fast.runtime.files import PathLike


class Labelled(NamedTuple):
    path: Path
    labelling: Labelling  # in the data's own class names
    images: list[str] | None  # None for an embeddings file
    model: str | None  # the one that an embeddings file names


def open_labelled(path: Path, split: Split) -> Labelled:
    check_choice("split", split, Split)
    if not path.exists():
        raise PreferError(f"cannot read {path}: there is no such file or folder")
    if path.is_file() and path.suffix.lower() in SUFFIXES:
        with open_embeddings(path) as file:
            return Labelled(path, _stored_labelling(file, split), None, file.maker.model)
    listing = list_images(path, split)
    return Labelled(path, Labelling.of(listing), listing.paths, None)


@dataclass(frozen=True)
class Dataset:
    """Opening one is quick, so every mistake in the input shows before any encoding starts."""

    name: str
    path: Path
    labelling: Labelling
    images: list[str] | None  # None for an embeddings file
    model: str | None  # the one that an embeddings file names
    benchmark: Benchmark | None
    failed: int = 0  # images that could not be read

    @classmethod
    def open(cls, data: PathLike, labels: Labels | None = None, split: Split = "all") -> "Dataset":
        vocabulary = None if labels is None else as_vocabulary(labels)
        path, own, images, model = open_labelled(Path(data), split)
        name = path.resolve().name if path.is_dir() else path.stem.removesuffix(f".{model}")
        labelling = own.against(vocabulary)
        classes = len(labelling.vocabulary)
        if classes < 2:
            raise PreferError(f"{path} has one class; give each class a folder, or add --labels")
        benchmark = recognise(np.unique(own.domains).tolist(), len(own.vocabulary))
        name = benchmark.name if benchmark else name
        if (classes, len(labelling.rows)) != (len(own.vocabulary), len(own.rows)):
            name, benchmark = f"{name}-{classes}", None
        # Distributions differ by a few duplicates and damaged files.
        if benchmark and len(own.rows) < 0.98 * benchmark.images:
            labelling = labelling.noting(f"This is part of {name}, which has {benchmark.images:,}.")
        return cls(name, path, labelling, images, model, benchmark)

    def embed(self, encoder: Encoder, settings: Settings) -> tuple["Dataset", Tensor]:
        """The readable part of this data set, and its unit embeddings, float32 [N, F]."""
        rows = self.labelling.rows
        if self.images is None:
            with open_embeddings(self.path) as file:
                file.maker.check(encoder.image_identity)
                stored = file.batch(range(len(file.rows)))
                batch = ImageBatch(stored.embeddings[rows], [stored.errors[row] for row in rows])
        else:
            paths = [self.images[row] for row in rows]
            batch = embed_cached(paths, encoder, settings.cache, settings.progress)
        embeddings = batch.embeddings.float()
        good = embeddings.isfinite().all(1) & embeddings.any(1)
        cause = next(filter(None, batch.errors), "an embedding is zero or not finite")
        labelling = self.labelling.only(good.numpy(), f"that failed; the first: {cause}")
        readable = replace(self, labelling=labelling, failed=int(torch.sum(~good)))
        return readable, nnf.normalize(embeddings[good].double(), dim=1, eps=0).float()


def _stored_labelling(file: EmbeddingsFile, split: Split) -> Labelling:
    """From the arrays `labels`, `class_names` and `domains`, or else from the images' paths."""
    arrays = _label_arrays(file.path)
    if not len(file.rows):
        raise PreferError(f"{file.path} holds no embeddings")
    if not {"labels", "class_names"} <= arrays.keys():
        if file.paths is None:
            raise PreferError(f"{file.path} has neither labels and class_names nor image paths")
        row_of = {str(path): row for row, path in enumerate(file.paths)}
        listing = arrange(list(row_of), split)
        return replace(Labelling.of(listing), rows=np.array([row_of[p] for p in listing.paths]))
    if split != "all":
        raise PreferError(f"{file.path} has no {split} split")
    labels, rows = arrays["labels"], np.arange(len(file.rows))
    vocabulary = as_vocabulary(arrays["class_names"])
    domains = arrays.get("domains", np.full(len(rows), "all"))
    if not labels.shape == domains.shape == rows.shape:
        raise PreferError(f"{file.path} needs a label and a domain for each of {len(rows):,} rows")
    _check_labels(labels, vocabulary, file.path)
    return Labelling(vocabulary, rows, labels.astype(np.int64), domains.astype(str))


def _check_labels(labels: np.ndarray, vocabulary: Vocabulary, path: Path) -> None:
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= len(vocabulary):
        raise PreferError(f"the labels in {path} must be integers from 0 to {len(vocabulary) - 1}")


def _label_arrays(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() != ".npz":
        return {}
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {
                key: archive[key] for key in {"labels", "class_names", "domains"} & set(archive)
            }
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise PreferError(f"cannot read labels from {path}: {first_line(error)}") from error
