"""`prefer-fast embed`."""

import logging
from collections import deque
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from prefer_fast import choices
from prefer_fast.cli import options
from prefer_fast.cli.overwriting import EMBEDDINGS, protect_inputs
from prefer_fast.cli.running import exit_if_failed, under_torchrun


def embed(
    images: Annotated[list[Path], Argument(help="Image files and folders.")],
    output: Annotated[Path, Option("--output", "-o", help="A .npz, .safetensors or .npy file.")],
    model: options.Model = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
) -> None:
    """Write image embeddings, to classify later or many times. Run it again to resume it."""
    from prefer_fast.classifier import jobs
    from prefer_fast.encoders import Encoder, embedding_files
    from prefer_fast.images import find_images
    from prefer_fast.output import terminal_text
    from prefer_fast.runtime.checkpoints import resume_folder
    from prefer_fast.runtime.distributed import join_world

    embedding_files.check_suffix(output)
    protect_inputs(output, images, EMBEDDINGS)
    paths = list(map(str, find_images(images)))
    world = join_world(under_torchrun())
    errors = {}
    with resume_folder(output, world) as folder:
        name = model or choices.DEFAULT_MODEL
        encoder = Encoder(name, device=world.device(device), precision=precision)
        source = jobs.image_source(paths, encoder)
        batches = source.tracked(jobs.embed(source, world, folder), "Embedding", world.is_main)
        if world.is_main:
            errors = embedding_files.write_embeddings(
                output, batches, paths, encoder.image_identity, folder
            )
        deque(batches, maxlen=0)  # the other ranks only do their share
    for cause in errors.values():
        logging.getLogger("prefer_fast").warning("%s", terminal_text(cause))
    exit_if_failed(len(errors), len(paths))
