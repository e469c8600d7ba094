"""`prefer-fast build`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from prefer_fast import choices
from prefer_fast.cli import options
from prefer_fast.cli.overwriting import CLASSIFIER, protect_inputs
from prefer_fast.cli.running import under_torchrun


def build(
    labels: Annotated[Path, Argument(help="One label a line, or CSV, TSV, JSON or YAML.")],
    output: options.ClassifierOutput,
    name_column: options.NameColumn = None,
    id_column: options.IdColumn = None,
    model: options.Model = None,
    method: options.Method = None,
    keep: options.Keep = None,
    elbow: Annotated[choices.Elbow, Option(help="How `paper` finds its cut.")] = "chord",
    score: Annotated[choices.Score, Option(help="The terms of `paper`'s score.")] = "combined",
    templates: options.Templates = None,
    prompts: options.Prompts = None,
    weights: Annotated[choices.WeightType, Option(help="How weights are stored.")] = "float16",
    calibration: Annotated[
        Path | None, Option(help="Unlabelled pictures, or their embeddings, to fit the masks to.")
    ] = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    backend: options.Backend = "auto",
) -> None:
    """Build a classifier from a file of labels. Run it again to resume it."""
    from prefer_fast.labels import read_labels

    protect_inputs(output, [labels, templates, prompts, calibration], CLASSIFIER)
    vocabulary = read_labels(labels, name_column=name_column, id_column=id_column)
    budget = options.parse_keep(keep)

    from prefer_fast.classifier.api import Classifier, file_format
    from prefer_fast.runtime.checkpoints import resume_folder
    from prefer_fast.runtime.distributed import join_world

    world = join_world(under_torchrun())
    with resume_folder(output, world) as folder:
        classifier = Classifier.build(
            vocabulary,
            model or choices.DEFAULT_MODEL,
            method=method or "stable",
            keep=budget,
            elbow=elbow,
            score=score,
            templates=templates,
            prompts=prompts,
            weights=weights,
            calibration=calibration,
            device=device,
            precision=precision,
            backend=backend,
            checkpoints=folder,
            distributed=under_torchrun(),
        )
        if world.is_main:
            file_format.save(output, classifier.contents, folder)
