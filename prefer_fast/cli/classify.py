"""`prefer-fast classify`."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from prefer_fast import choices
from prefer_fast.cli import options
from prefer_fast.cli.overwriting import protect_inputs
from prefer_fast.cli.running import (
    exit_if_failed,
    format_of,
    text_output,
    under_torchrun,
)
from prefer_fast.errors import PreferError

if TYPE_CHECKING:
    from prefer_fast.classifier.jobs import Source
    from prefer_fast.classifier.prediction import Prediction
    from prefer_fast.encoders.embedding_files import EmbeddingsFile
    from prefer_fast.output import Row


def classify(
    images: Annotated[
        list[Path], Argument(help="Image files and folders, or one embeddings file.")
    ],
    classifier: Annotated[Path | None, Option(help="A file from `build`.")] = None,
    labels: Annotated[Path | None, Option(help="Build a classifier from these labels.")] = None,
    name_column: options.NameColumn = None,
    id_column: options.IdColumn = None,
    top_k: Annotated[int, Option("--top-k", "-k", min=1, help="Labels for each image.")] = 5,
    format: Annotated[
        choices.OutputFormat | None, Option(show_default="the output's suffix, or table")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write here. Such a run can be resumed.")
    ] = None,
    model: options.Model = None,
    method: options.Method = None,
    keep: options.Keep = None,
    templates: options.Templates = None,
    prompts: options.Prompts = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    backend: options.Backend = "auto",
    split: Annotated[
        Literal["images", "classes"], Option(help="What torchrun's ranks divide between them.")
    ] = "images",
) -> None:
    """Give each image its most likely labels."""
    if (classifier is None) == (labels is None):
        raise PreferError("give either --classifier FILE or --labels FILE")
    if classifier and (method or keep or templates or prompts or name_column or id_column):
        raise PreferError(
            "--method, --keep, --templates, --prompts and the columns go with --labels or `build`"
        )
    protect_inputs(output, [*images, classifier, labels, templates, prompts])
    style = format or format_of(output, choices.OutputFormat)

    from prefer_fast.classifier import jobs
    from prefer_fast.classifier.api import Classifier
    from prefer_fast.labels import read_labels
    from prefer_fast.labels.vocabulary import repeats
    from prefer_fast.output import write_rows
    from prefer_fast.runtime.checkpoints import resume_folder
    from prefer_fast.runtime.distributed import join_world

    world = join_world(under_torchrun())
    failed = 0
    with _opened(images) as inputs, resume_folder(output, world) as folder:
        runtime: Any = {"device": world.device(device), "precision": precision, "backend": backend}
        if classifier:
            engine = Classifier.load(classifier, model=model, **runtime)
        elif labels:
            engine = Classifier.build(
                read_labels(labels, name_column=name_column, id_column=id_column),
                model or choices.DEFAULT_MODEL,
                method=method or "stable",
                keep=options.parse_keep(keep),
                templates=templates,
                prompts=prompts,
                checkpoints=folder,
                distributed=under_torchrun(),
                **runtime,
            )
        if isinstance(inputs, list):
            source = jobs.image_source(inputs, engine.encoder)
        else:
            inputs.check_model(engine.model)
            source = jobs.stored_source(inputs, min(top_k, len(engine)))
        run = jobs.classify_split if split == "classes" else jobs.classify
        # On a terminal the rows themselves show the progress.
        show = world.is_main and (output is not None or not sys.stdout.isatty())
        predictions = source.tracked(run(source, engine, top_k, world, folder), "Classifying", show)
        if world.is_main:
            with text_output(output, folder) as stream:
                rows = _rows(source, predictions, bool(repeats(engine.labels)))
                failed = write_rows(rows, style, stream, min(top_k, len(engine)))
        deque(predictions, maxlen=0)  # the other ranks only do their share
    exit_if_failed(failed, source.images)


@contextmanager
def _opened(inputs: list[Path]) -> Iterator["list[str] | EmbeddingsFile"]:
    from prefer_fast.encoders.embedding_files import SUFFIXES, open_embeddings
    from prefer_fast.images import find_images

    if not any(path.suffix.lower() in SUFFIXES for path in inputs):
        yield list(map(str, find_images(inputs)))
    elif len(inputs) > 1:
        raise PreferError("an embeddings file must be the only input")
    else:
        with open_embeddings(inputs[0]) as file:
            yield file


def _rows(source: "Source", predictions: Iterable["Prediction"], repeated: bool) -> Iterator["Row"]:
    """Where names are `repeated` and have no ids, positions stand in to tell them apart."""
    from prefer_fast.output import Row

    for step, prediction in zip(source.steps, predictions, strict=True):
        labels, ids = prediction.labels, prediction.ids
        if repeated and not ids:
            ids = [list(map(str, row)) for row in prediction.indices.tolist()]
        for at, probabilities in enumerate(prediction.probabilities.tolist()):
            name = source.name(step[at])
            if error := prediction.errors[at]:
                yield Row(name, [], None, [], error)
            else:
                yield Row(name, labels[at], ids[at] if ids else None, probabilities)
