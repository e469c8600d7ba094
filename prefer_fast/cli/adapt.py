"""`prefer-fast adapt`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from prefer_fast.cli import options
from prefer_fast.cli.running import exit_if_failed
from prefer_fast.errors import PreferError
from prefer_fast.output.overwriting import CLASSIFIER, protect_inputs
from prefer_fast.runtime.files import check_writable

if TYPE_CHECKING:
    from prefer_fast.classifier.examples import Examples
    from prefer_fast.encoders import ModelIdentity


def adapt(
    classifier: Annotated[Path, Argument(help="A file from `build`.")],
    output: options.ClassifierOutput,
    images: Annotated[
        list[Path] | None,
        Argument(help="Unlabelled image files and folders, or one embeddings file."),
    ] = None,
    labelled: Annotated[
        Path | None,
        Option(
            "--labelled",
            "--labeled",
            help="Examples: a folder of CLASS/image, or a file that `embed` made from one.",
        ),
    ] = None,
    model: options.Model = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    backend: options.Backend = "auto",
) -> None:
    """Improve a classifier on your own pictures, with or without labels."""
    if not (images or labelled):
        raise PreferError("give unlabelled pictures, or --labelled FOLDER, or both")
    # Adapting cannot be undone, so unlike `edit` it does not replace its classifier.
    protect_inputs(output, [classifier, *(images or []), labelled], CLASSIFIER)
    check_writable(output)

    from prefer_fast.classifier import adapting
    from prefer_fast.classifier.api import Classifier
    from prefer_fast.classifier.examples import Pictures

    loaded = Classifier.load(
        classifier, model=model, device=device, precision=precision, backend=backend
    )
    examples, labels = _examples(labelled, loaded.model) if labelled else ([], [])
    others = _unlabelled(images, examples) if images else []
    parts = [Pictures(part, loaded.model) for part in (examples, others)]
    labels += [None] * len(parts[1])
    adapted, failed = adapting.adapt_to(loaded, parts, labels, progress=True)
    loaded.with_contents(adapted).save(output)
    exit_if_failed(failed, len(labels))


def _examples(path: Path, model: "ModelIdentity") -> tuple["Examples", list[str | None]]:
    """The pictures, or their embeddings, and each one's class, as `evaluate` reads them."""
    from prefer_fast.classifier.examples import read_embeddings
    from prefer_fast.evaluation.datasets import open_labelled

    dataset = open_labelled(path, "all")
    names, rows = dataset.labelling.vocabulary.names, dataset.labelling.rows
    labels: list[str | None] = [names[label] for label in dataset.labelling.labels]
    if dataset.images is None:
        return read_embeddings(path, model)[rows], labels
    return [dataset.images[row] for row in rows], labels


def _unlabelled(paths: list[Path], examples: "Examples") -> "Examples":
    """Without the examples' own files, which would leak into their cross-validation."""
    from prefer_fast.classifier.examples import is_embeddings_file
    from prefer_fast.images import find_images

    if any(map(is_embeddings_file, paths)):
        if len(paths) > 1:
            raise PreferError("an embeddings file must be the only unlabelled input")
        return paths[0]
    taken = set(map(os.path.realpath, examples)) if isinstance(examples, list) else set()
    return [path for path in find_images(paths) if os.path.realpath(path) not in taken]
