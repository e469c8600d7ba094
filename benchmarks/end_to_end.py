"""Time the whole job, from labels and image files to answers, beside open_clip and OpenVINO."""

import argparse
import json
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

import open_clip
import torch
from safetensors.torch import save_file

from benchmarks.pipeline import building, classifying, fidelity, routes
from benchmarks.pipeline.bench import Bench
from prefer_fast import Encoder, choices
from prefer_fast.encoders.naming import exact_name

CASES: dict[str, Callable[[Bench], None]] = {
    "help": classifying.help_text,
    "one-picture": classifying.one_picture,
    "load": classifying.loading,
    "build": building.with_bank,
    "cupl": building.with_sentences,
    "over-float32": building.over_float32,
    "classify": partial(classifying.images, sets=[(5, (500, 375)), (400, (500, 375))]),
    "large-jpegs": partial(classifying.images, sets=[(50, (4032, 3024))]),
    "openvino": classifying.beside_openvino,
    "routes": routes.routes,
    "shard-memory": routes.shard_memory,
    "own-embeddings": routes.own_embeddings,
    "transformers": routes.transformers_clip,
    "image-fidelity": fidelity.of_images,
    "text-fidelity": fidelity.of_text,
    "growth": building.growth,
    "million": building.million,
}


def with_random_weights(model: str, folder: Path) -> Path:
    """A model folder of the same architecture, for a machine that cannot download weights."""
    architecture = exact_name(model).partition("/")[0]
    config = {"model_cfg": open_clip.get_model_config(architecture)}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    weights = open_clip.create_model(architecture).state_dict()
    save_file(weights, folder / "open_clip_model.safetensors")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", default=choices.DEFAULT_MODEL)
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=get_args(choices.Precision), default="auto")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--data", type=Path, help="a folder of real images, labels and prompts")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model
        if arguments.random_weights:
            model = with_random_weights(model, Path(scratch))
        encoder = Encoder(model, device=arguments.device, precision=arguments.precision)
        bench = Bench(encoder, Path(scratch), arguments.data)
        bench.report(
            "setting",
            model=arguments.model + " with random weights" * arguments.random_weights,
            device=torch.cuda.get_device_name(encoder.device)
            if bench.on_gpu
            else f"{platform.machine()} CPU with {torch.get_num_threads()} threads",
            text=str(encoder.text_dtype),
            images=str(encoder.image_dtype),
            torch=torch.__version__,
            open_clip=open_clip.__version__,
        )
        for name in arguments.only:
            CASES[name](bench)
    if arguments.json:
        arguments.json.write_text(json.dumps(bench.rows, indent=1))


if __name__ == "__main__":
    main()
