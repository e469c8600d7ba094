"""`prefer-fast classify`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from prefer_fast import choices
from prefer_fast.cli import options
from prefer_fast.cli.running import exit_if_failed, quiet_pipe, under_torchrun
from prefer_fast.errors import PreferError
from prefer_fast.output.overwriting import protect_inputs


def classify(
    images: Annotated[
        list[Path] | None,
        Argument(help="Image files, folders, tar or zip archives, Parquet or embeddings files."),
    ] = None,
    classifier: Annotated[Path | None, Option(help="A file from `build`.")] = None,
    labels: Annotated[Path | None, Option(help="Build a classifier from these labels.")] = None,
    name_column: options.NameColumn = None,
    id_column: options.IdColumn = None,
    top_k: Annotated[int, Option("--top-k", "-k", min=1, help="Labels for each image.")] = 5,
    level: Annotated[
        int | None, Option(min=1, help="Answer at this level of the tree; 1 is the top.")
    ] = None,
    confidence: Annotated[
        float | None, Option(help="Answer with the deepest node that is this probable, as in 0.8.")
    ] = None,
    min_score: options.MinScore = None,
    scores: Annotated[bool, Option("--scores", help="Give each label's cosine too.")] = False,
    format: Annotated[
        choices.OutputFormat | None, Option(show_default="the output's suffix, or table")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write here. Such a run can be resumed.")
    ] = None,
    paths: options.PathList = None,
    column: options.Column = None,
    key_column: options.KeyColumn = None,
    model: options.Model = None,
    method: options.Method = None,
    keep: options.Keep = None,
    templates: options.Templates = None,
    prompts: options.Prompts = None,
    verbatim: options.Verbatim = False,
    device: options.Device = None,
    precision: options.Precision = "auto",
    backend: options.Backend = "auto",
    split: Annotated[
        choices.Split, Option(help="What torchrun's ranks divide between them.")
    ] = "images",
) -> None:
    """Give each image its most likely labels."""
    if (classifier is None) == (labels is None):
        raise PreferError("give either --classifier FILE or --labels FILE")
    if classifier and (name_column or id_column):
        raise PreferError(
            "--name-column and --id-column go with --labels; a Parquet input takes --column and "
            "--key-column"
        )
    if classifier and (method or keep or templates or prompts or verbatim):
        raise PreferError(
            "--method, --keep, --templates, --prompts and --verbatim go with --labels or `build`"
        )
    protect_inputs(output, [classifier, labels, templates, prompts])

    from prefer_fast.classifier.api import Classifier
    from prefer_fast.classifier.asking import Question
    from prefer_fast.jobs.classify import classify_files
    from prefer_fast.labels import read_labels

    runtime: Any = {"device": device, "precision": precision, "backend": backend}

    def build(checkpoints: Path | None) -> Classifier:
        assert labels is not None
        vocabulary = read_labels(labels, name_column=name_column, id_column=id_column)
        Question(top_k, level, confidence).check_fits(vocabulary)
        return Classifier.build(
            vocabulary,
            model or choices.DEFAULT_MODEL,
            method=method or "stable",
            keep=options.parse_keep(keep),
            templates=templates,
            prompts=prompts,
            verbatim=verbatim,
            checkpoints=checkpoints,
            distributed=under_torchrun(),
            **runtime,
        )

    with quiet_pipe():
        report = classify_files(
            images or [],
            classifier or build,
            output,
            k=top_k,
            level=level,
            confidence=confidence,
            min_score=min_score,
            scores=scores,
            format=format,
            path_list=paths,
            column=column,
            key_column=key_column,
            # On a terminal the rows themselves show the progress.
            progress=output is not None or not sys.stdout.isatty(),
            distributed=under_torchrun(),
            split=split,
            **(runtime | {"model": model} if classifier else {}),
        )
    exit_if_failed(report.failed, report.images)
