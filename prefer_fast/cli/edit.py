"""`prefer-fast edit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from prefer_fast.cli import options
from prefer_fast.errors import PreferError
from prefer_fast.output.overwriting import CLASSIFIER, protect_inputs


def edit(
    classifier: Annotated[Path, Argument(help="A file from `build`.")],
    output: options.ClassifierOutput,
    only: Annotated[Path | None, Option(help="Keep only the labels in this file.")] = None,
    remove: Annotated[Path | None, Option(help="Then drop the labels in this file.")] = None,
    add: Annotated[Path | None, Option(help="Then add the labels in this file.")] = None,
    name_column: options.NameColumn = None,
    id_column: options.IdColumn = None,
    prompts: options.Prompts = None,
    model: options.Model = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    backend: options.Backend = "auto",
) -> None:
    """Change a classifier's labels without encoding the others again."""
    if not (only or remove or add):
        raise PreferError("give at least one of --only, --remove and --add")
    if prompts and not add:
        raise PreferError("--prompts describes the labels of --add, which is missing")
    protect_inputs(output, [only, remove, add, prompts], CLASSIFIER)

    from prefer_fast.classifier.api import Classifier
    from prefer_fast.labels.reading import read_keys, read_labels
    from prefer_fast.runtime.checkpoints import resume_folder
    from prefer_fast.runtime.distributed import World

    columns = {"name_column": name_column, "id_column": id_column}
    with resume_folder(output, World()) as folder:
        edited = Classifier.load(
            classifier, model=model, device=device, precision=precision, backend=backend
        )
        if only:
            edited = edited.subset(read_keys(only, **columns))
        if remove:
            edited = edited.remove(read_keys(remove, **columns))
        if add:
            edited = edited.add(read_labels(add, **columns), prompts=prompts, checkpoints=folder)
        edited.save(output)
