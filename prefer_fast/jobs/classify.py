"""Classify files, shards and tables into one file of results."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from prefer_fast import choices
from prefer_fast.classifier.api import Classifier
from prefer_fast.classifier.asking import Question, answerer_for
from prefer_fast.classifier.prediction import Prediction
from prefer_fast.classifier.shares import Share, read_share, take_share
from prefer_fast.encoders import ImageBatch, ModelIdentity
from prefer_fast.errors import PreferError
from prefer_fast.images.decode import Encoded
from prefer_fast.jobs.inputs import OpenFile, find_inputs, open_inputs
from prefer_fast.jobs.running import Job, JobReport, Result
from prefer_fast.jobs.steps import Plan, Step
from prefer_fast.labels import Vocabulary
from prefer_fast.labels.vocabulary import repeats
from prefer_fast.ops import TopK
from prefer_fast.ops.group_scoring import GroupTopK
from prefer_fast.output import Columns, Row, write_rows
from prefer_fast.output.destinations import format_of
from prefer_fast.output.overwriting import protect_inputs
from prefer_fast.output.page import thumbnail
from prefer_fast.runtime.checkpoints import resume_folder
from prefer_fast.runtime.distributed import World, join_world
from prefer_fast.runtime.files import PathLike
from prefer_fast.runtime.tensor_file import TensorRecord


def classify_files(
    inputs: PathLike | Iterable[PathLike],
    classifier: Classifier | PathLike | Callable[[Path | None], Classifier],
    output: PathLike | None = None,
    *,
    k: int = 5,
    level: int | None = None,
    confidence: float | None = None,
    min_score: float | None = None,
    scores: bool = False,
    format: choices.OutputFormat | None = None,
    path_list: PathLike | None = None,
    column: str | None = None,
    key_column: str | None = None,
    progress: bool = True,
    distributed: bool = False,
    split: choices.Split = "images",
    **loading: Any,
) -> JobReport:
    """What `prefer-fast classify` does. Call it again to resume a run that has an `output`.

    Args:
        inputs: Image files, folders, tar or zip archives, Parquet tables or embeddings files.
        classifier: Or a function that builds one, given a folder for its `checkpoints`; or a saved
            one's path, which `loading` then opens with the arguments of `Classifier.load`.
        output: The file to write; by default stdout.
        k, level, confidence, min_score: As for `Classifier.predict`.
        scores: Whether to write each label's cosine too.
        format: By default the output's suffix names it.
        path_list: A file of more inputs, one path a line; `-` is stdin.
        column: A table's column of images, paths or embeddings, where it has several.
        key_column: A table's column to give as each row's `key`, in place of its number.
        progress: Whether to show a bar on a terminal.
        distributed: True under torchrun, where every rank makes this call and rank 0 writes.
        split: Whether the ranks divide the `images`, or the `classes` too.
    """
    question, world = Question(k, level, confidence, min_score), join_world(distributed)
    target = None if output is None else Path(output)
    style = _check_output(target, format)
    choices.check_choice("split", split, choices.Split)
    files = find_inputs(inputs, path_list, world)
    saved = classifier if isinstance(classifier, str | os.PathLike) else None
    protect_inputs(target, [*files, path_list, saved])
    with OpenFile() as opened, resume_folder(target, world) as folder:
        sources = open_inputs(files, opened, column, key_column)
        sharing = world if split == "classes" else World()
        classifier = classifier(folder) if callable(classifier) else classifier
        own, share = _own_share(classifier, sharing, world, loading)
        head, vocabulary = answerer_for(question, own.head, share.vocabulary, share.first, sharing)
        k = min(question.k, len(vocabulary))
        encoder = own.encoder if any(source.has_pictures for source in sources) else None
        plan = Plan.of(own.model, encoder, k)
        job = Job(sources, plan, encoder, world, folder, progress)

        def finish(step: Step, batch: ImageBatch) -> TensorRecord:
            top = head(batch.embeddings.to(own.device), k)
            tensors = {name: part.cpu() for name, part in top._asdict().items()}
            return TensorRecord(tensors, _notes(step, batch, style))

        settings = [share.digest() if folder or world.size > 1 else None, asdict(question), style]
        if sharing.size == 1:
            results = job.run("Classifying", finish, settings)
        else:
            results = _on_every_rank(job, finish, settings, style)
        if not world.is_main:
            deque(results, maxlen=0)
            return JobReport()
        report, vocabulary = JobReport(), _told_apart(vocabulary)
        rows = _rows(results, vocabulary, plan.model, min_score, report)
        write_rows(rows, style, target, Columns(k, bool(vocabulary.ids), scores, job.key_type))
    return report


def _check_output(output: Path | None, format: choices.OutputFormat | None) -> choices.OutputFormat:
    style = format or format_of(output, choices.OutputFormat)
    choices.check_choice("format", style, choices.OutputFormat)
    if style == "parquet" and output is None:
        raise PreferError("Parquet is not text; give a file to write it to")
    return style


def _own_share(
    classifier: Classifier | PathLike, sharing: World, world: World, loading: dict[str, Any]
) -> tuple[Classifier, Share]:
    if isinstance(classifier, Classifier):
        if loading:
            raise PreferError(f"{', '.join(loading)}: that is for a classifier given by its path")
        contents, share = take_share(classifier.contents, sharing)
        return classifier if sharing.size == 1 else classifier.with_contents(contents), share
    if not isinstance(classifier, str | os.PathLike):
        raise PreferError(f"give a Classifier or its file, not a {type(classifier).__name__}")
    contents, share = read_share(classifier, sharing)
    loading["device"] = world.device(loading.get("device"))
    return Classifier(contents, **loading), share


def _on_every_rank(
    job: Job, finish: Callable[[Step, ImageBatch], TensorRecord], settings: object, style: str
) -> Iterator[Result]:
    """Each rank embeds its share of the images, and all score every image against their classes."""

    def embed(step: Step, batch: ImageBatch) -> TensorRecord:
        return TensorRecord({"embeddings": batch.embeddings.cpu()}, _notes(step, batch, style))

    job.world.agree("their classifier", settings)
    for origins, (tensors, notes) in job.run("Classifying", embed, style, to_all_ranks=True):
        batch = ImageBatch(tensors["embeddings"], notes["errors"])
        yield Result(
            origins, TensorRecord(finish(Step(origins, batch, None), batch).tensors, notes)
        )


def _notes(step: Step, batch: ImageBatch, style: str) -> dict[str, Any]:
    """A page reads files again for itself, but a shard's bytes are at hand only now."""
    thumbnails = None
    if style == "html" and not isinstance(step.content, ImageBatch):
        thumbnails = [thumbnail(one) if isinstance(one, Encoded) else "" for one in step.content]
    return {"errors": batch.errors, "thumbnails": thumbnails}


def _told_apart(vocabulary: Vocabulary) -> Vocabulary:
    """Where names repeat and have no ids, their paths stand in, or else their positions."""
    if vocabulary.ids or not repeats(vocabulary.names):
        return vocabulary
    paths = vocabulary.paths()
    ids = list(map(str, range(len(paths)))) if repeats(paths) else paths
    return Vocabulary.unchecked(names=vocabulary.names, ids=ids)


def _rows(
    results: Iterable[Result],
    vocabulary: Vocabulary,
    model: ModelIdentity,
    min_score: float | None,
    report: JobReport,
) -> Iterator[Row]:
    for origins, (tensors, notes) in results:
        top = (GroupTopK if "peaks" in tensors else TopK)(**tensors)
        prediction = Prediction.of(top, vocabulary, model, min_score, notes["errors"])
        report.add(prediction.errors)
        thumbnails = notes["thumbnails"] or [None] * len(origins)
        for row, origin, image in zip(prediction, origins, thumbnails, strict=True):
            (row.path, row.shard, row.key), row.thumbnail = origin, image
            yield row
