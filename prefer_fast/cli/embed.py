"""`prefer-fast embed`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from prefer_fast import choices
from prefer_fast.cli import options
from prefer_fast.cli.running import exit_if_failed, under_torchrun


def embed(
    output: Annotated[
        Path, Option("--output", "-o", help="A .npz, .safetensors, .npy or .parquet file.")
    ],
    images: Annotated[
        list[Path] | None,
        Argument(help="Image files, folders, tar or zip archives, or Parquet files."),
    ] = None,
    paths: options.PathList = None,
    column: options.Column = None,
    key_column: options.KeyColumn = None,
    model: options.Model = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Write image embeddings, to classify later or many times. Run it again to resume it."""
    from prefer_fast.jobs.embed import embed_files

    report = embed_files(
        images or [],
        output,
        model or choices.DEFAULT_MODEL,
        path_list=paths,
        column=column,
        key_column=key_column,
        device=device,
        precision=precision,
        distributed=under_torchrun(),
    )
    exit_if_failed(report.failed, report.images)
