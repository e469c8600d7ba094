"""Image embeddings, computed once and kept under a hash of all that they depend on."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

import torch

from prefer_fast.classifier import jobs
from prefer_fast.encoders import Encoder, ImageBatch
from prefer_fast.errors import PreferError
from prefer_fast.runtime.distributed import World


def embed_cached(
    paths: Sequence[str], encoder: Encoder, cache: Path | None, progress: bool
) -> ImageBatch:
    """All the images' embeddings, on the CPU."""
    source = replace(jobs.image_source(paths, encoder), steps=list(_steps(paths, encoder)))
    folder = cache and cache / version("prefer-fast")
    try:
        batches = list(
            source.tracked(jobs.embed(source, World(), folder), "Encoding images", progress)
        )
    except (OSError, PreferError) as error:  # an unreadable image is a result, so this is the cache
        if cache is None:
            raise
        raise PreferError(f"{error}; choose another --cache than {cache}, or --no-cache") from error
    errors = [error for batch in batches for error in batch.errors]
    return ImageBatch(torch.cat([batch.embeddings for batch in batches]), errors)


def _steps(paths: Sequence[str], encoder: Encoder) -> Iterator[range]:
    """No step spans two folders, so a new file leaves the other folders' entries valid."""
    start = 0
    for _, files in groupby(paths, os.path.dirname):
        rows = range(start, start + len(list(files)))
        yield from encoder.groups_of(rows)
        start = rows.stop
