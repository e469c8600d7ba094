"""Long runs over many images: shared between ranks, resumable, and streamed in input order."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from prefer_fast.classifier import file_format
from prefer_fast.classifier.api import Classifier
from prefer_fast.classifier.head import SplitHead
from prefer_fast.classifier.prediction import Prediction
from prefer_fast.encoders import Encoder, ImageBatch
from prefer_fast.encoders.embedding_files import EmbeddingsFile
from prefer_fast.runtime.checkpoints import replay
from prefer_fast.runtime.distributed import World
from prefer_fast.runtime.progress import progress_bar
from prefer_fast.runtime.tensor_file import TensorRecord, checksum, content_hash

Result = TypeVar("Result")

_STORED_ROWS_A_STEP = 4096
_ANSWERS_A_STEP = 1 << 20


@dataclass(frozen=True)
class Source:
    """Where image embeddings come from, a step at a time."""

    steps: list[range]
    name: Callable[[int], str]
    embed: Callable[[Sequence[range]], Iterator[ImageBatch]]
    inputs: Callable[[range], object]  # all that a step's embeddings depend on

    @property
    def images(self) -> int:
        return sum(map(len, self.steps))

    def tracked(self, results: Iterable[Result], title: str, show: bool) -> Iterator[Result]:
        """One result for each step, passed on under a progress bar."""
        with progress_bar(title, self.images, show) as advance:
            for step, result in zip(self.steps, results, strict=True):
                yield result
                advance(len(step))


def _version_of(path: str | Path) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116 (a million Path objects would cost seconds)
    except OSError:
        return None
    # The change time notices a mended permission, and a replacement that kept size and date.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def image_source(paths: Sequence[str], encoder: Encoder) -> Source:
    def files(step: range) -> Sequence[str]:
        return paths[step.start : step.stop]

    return Source(
        steps=encoder.groups_of(range(len(paths))),
        name=paths.__getitem__,
        embed=lambda steps: encoder.embed_groups([files(step) for step in steps]),
        inputs=lambda step: [encoder.digest, [(path, _version_of(path)) for path in files(step)]],
    )


def stored_source(file: EmbeddingsFile, k: int) -> Source:
    rows, version = range(len(file.rows)), _version_of(file.path)
    size = max(1, min(_STORED_ROWS_A_STEP, _ANSWERS_A_STEP // k))
    return Source(
        steps=[rows[at : at + size] for at in rows[::size]],
        name=file.name,
        embed=lambda steps: map(file.batch, steps),
        inputs=lambda step: [str(file.path), version, step.start, step.stop],
    )


def _run(
    source: Source,
    finish: Callable[[ImageBatch], TensorRecord],
    settings: object,
    world: World,
    checkpoints: Path | None,
) -> Iterator[TensorRecord]:
    if world.size > 1:
        names = content_hash(list(map(source.name, range(source.images))))
        world.agree("their images or settings", (names, source.steps[:1], settings))
    own = replay(
        world.own_steps(source.steps),
        lambda steps: map(finish, source.embed(steps)),
        lambda step: [settings, source.inputs(step)],
        checkpoints,
    )
    return world.in_order(own, len(source.steps))


def embed(source: Source, world: World, checkpoints: Path | None) -> Iterator[ImageBatch]:
    """Every step's embeddings, on the CPU of every rank."""

    def finish(batch: ImageBatch) -> TensorRecord:
        return TensorRecord({"embeddings": batch.embeddings.cpu()}, {"errors": batch.errors})

    for tensors, notes in _run(source, finish, "embed", world, checkpoints):
        yield ImageBatch(tensors["embeddings"], notes["errors"])


def classify(
    source: Source, classifier: Classifier, k: int, world: World, checkpoints: Path | None
) -> Iterator[Prediction]:
    """Every step's prediction. Each rank holds all classes and takes a share of the images."""

    def finish(batch: ImageBatch) -> TensorRecord:
        top = classifier.head(batch.embeddings.to(classifier.device), k)
        return TensorRecord(
            {n: part.cpu() for n, part in top._asdict().items()}, {"errors": batch.errors}
        )

    digest = _digest(classifier) if checkpoints or world.size > 1 else None
    for tensors, notes in _run(source, finish, [digest, k], world, checkpoints):
        scores = tensors["indices"], tensors["logits"], tensors["probabilities"]
        yield Prediction.of(scores, notes["errors"], classifier.contents.vocabulary)


def classify_split(
    source: Source, classifier: Classifier, k: int, world: World, checkpoints: Path | None
) -> Iterator[Prediction]:
    """As `classify`, but each rank's device holds a share of the classes and scores every image."""
    world.agree("their classifier", (_digest(classifier), k))
    head_of = partial(classifier.contents.head, classifier.backend)
    head = SplitHead(head_of, len(classifier), world).to(classifier.device)
    for embeddings, errors in embed(source, world, checkpoints):
        top = head(embeddings.to(classifier.device), k)
        yield Prediction.of(top, errors, classifier.contents.vocabulary)


def _digest(classifier: Classifier) -> str:
    return checksum(file_format.to_record(classifier.contents).tensors, repr(classifier.model))
