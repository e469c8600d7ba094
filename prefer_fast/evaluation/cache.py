"""Image embeddings, computed once and kept under a hash of all that they depend on."""

import os
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

import torch

from prefer_fast.encoders import Encoder, ImageBatch
from prefer_fast.errors import PreferError
from prefer_fast.jobs.inputs import Files
from prefer_fast.jobs.running import Job
from prefer_fast.jobs.steps import Plan


def cached_batches(
    paths: Sequence[str], encoder: Encoder, cache: Path | None, progress: bool
) -> Iterator[ImageBatch]:
    """The images' embeddings in order, on the CPU."""
    # No step spans two folders, so a new file leaves the other folders' entries valid.
    folders = [Files(list(files)) for _, files in groupby(paths, os.path.dirname)]
    plan = Plan.of(encoder.identity, encoder)
    job = Job(
        folders,
        plan,
        encoder,
        checkpoints=cache and cache / version("prefer-fast"),
        progress=progress,
    )
    try:
        yield from (batch for _, batch in job.embeddings())
    except (OSError, PreferError) as error:  # an unreadable image is a result, so this is the cache
        if cache is None:
            raise
        raise PreferError(f"{error}; choose another --cache than {cache}, or --no-cache") from error


def embed_cached(
    paths: Sequence[str], encoder: Encoder, cache: Path | None, progress: bool
) -> ImageBatch:
    """All of `cached_batches` at once."""
    batches = list(cached_batches(paths, encoder, cache, progress))
    errors = [error for batch in batches for error in batch.errors]
    return ImageBatch(torch.cat([batch.embeddings for batch in batches]), errors)
