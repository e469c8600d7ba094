"""`prefer-fast build`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from prefer_fast import choices
from prefer_fast.cli import options
from prefer_fast.cli.running import under_torchrun
from prefer_fast.errors import PreferError
from prefer_fast.output.overwriting import CLASSIFIER, protect_inputs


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
    verbatim: options.Verbatim = False,
    class_embeddings: Annotated[
        Path | None, Option(help="Your own text embeddings [C, F], in place of a model.")
    ] = None,
    domain_embeddings: Annotated[
        Path | None, Option(help="And those in domains, [C, D, F].")
    ] = None,
    scale: Annotated[
        float | None, Option(help="What their cosines are multiplied by.", show_default="100")
    ] = None,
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

    if class_embeddings is None and (domain_embeddings or scale is not None):
        raise PreferError("--domain-embeddings and --scale go with --class-embeddings")
    if class_embeddings and (model or templates or prompts or verbatim or precision != "auto"):
        raise PreferError("--class-embeddings replaces the model, its precision and its prompts")
    protect_inputs(
        output,
        [labels, templates, prompts, calibration, class_embeddings, domain_embeddings],
        CLASSIFIER,
    )
    vocabulary = read_labels(labels, name_column=name_column, id_column=id_column)
    shared: Any = {"method": method or "stable", "keep": options.parse_keep(keep), "elbow": elbow}
    shared |= {"score": score, "weights": weights, "device": device, "backend": backend}
    shared["calibration"] = calibration

    from prefer_fast.classifier.api import Classifier
    from prefer_fast.encoders.embedding_files import mapped_array
    from prefer_fast.runtime.checkpoints import resume_folder
    from prefer_fast.runtime.distributed import join_world

    world = join_world(under_torchrun())
    with resume_folder(output, world) as folder, ExitStack() as files:
        if class_embeddings:
            given = {"class_embeddings": class_embeddings, "domain_embeddings": domain_embeddings}
            shared |= {n: files.enter_context(mapped_array(p, n)) for n, p in given.items() if p}
            scale = 100.0 if scale is None else scale
            classifier = Classifier.from_embeddings(vocabulary, scale=scale, **shared)
        else:
            classifier = Classifier.build(
                vocabulary,
                model or choices.DEFAULT_MODEL,
                templates=templates,
                prompts=prompts,
                verbatim=verbatim,
                precision=precision,
                checkpoints=folder,
                distributed=under_torchrun(),
                **shared,
            )
        if world.is_main:
            classifier.save(output)
