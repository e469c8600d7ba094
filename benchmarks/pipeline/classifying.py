"""How fast a classifier starts and gets through images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.pipeline import baselines, openvino_tower
from benchmarks.pipeline.bench import Bench
from benchmarks.pipeline.building import imagenet_names, made_up_labels
from prefer_fast import Classifier, Vocabulary
from prefer_fast.encoders.vision import image_tower


def jpegs(bench: Bench, count: int, size: tuple[int, int]) -> Path:
    """A folder of different JPEGs, as detailed as photographs: smooth colours under fine grain."""
    folder = bench.scratch / f"{count}-{size[0]}"
    folder.mkdir()
    random = np.random.default_rng(0)
    grain = random.integers(0, 24, (size[1], size[0], 3), dtype=np.uint8)
    for number in range(count):
        colours = Image.fromarray(random.integers(0, 232, (12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(colours.resize(size, Image.Resampling.BILINEAR)) + grain
        Image.fromarray(pixels).save(folder / f"{number:06}.jpg", quality=90)
    return folder


def images(bench: Bench, sets: list[tuple[int, tuple[int, int]]]) -> None:
    """`sets` are counts of JPEGs and their sizes. A GPU gets more of all but a handful."""
    device = bench.encoder.device
    classifier = Classifier.build(imagenet_names(345), bench.encoder, progress=False)
    matrix, saved = classifier.matrix(), bench.scratch / "classifier"
    classifier.save(saved)
    torch.save(matrix, bench.scratch / "matrix.pt")
    model, preprocess = baselines.load(bench.model, device)
    half = baselines.in_half_precision(baselines.load(bench.model, device)[0], device)
    loops: dict[str, Callable[..., object]] = {
        "ours": partial(classifier.predict, progress=False),
        "readme": partial(baselines.readme_loop, model, preprocess, matrix=matrix),
        "tuned": partial(baselines.tuned_loop, half, preprocess, matrix=matrix),
    }

    def report(work: str, count: int, seconds: dict[str, float]) -> None:
        bench.report(
            work,
            images_a_second=count / seconds["ours"],
            times_readme_loop=seconds["readme"] / seconds["ours"],
            times_tuned_loop=seconds["tuned"] / seconds["ours"],
        )

    for count, size in sets:
        count *= 16 if bench.on_gpu and count >= 10 else 1
        folder = jpegs(bench, count, size)
        paths, work = sorted(folder.iterdir()), f"{count:,} JPEGs of {size[0]}×{size[1]}"
        seconds = {}
        for name, loop in loops.items():
            loop(paths[:8])
            seconds[name], _ = bench.timed(partial(loop, paths), rounds=5 if count < 10 else 1)
        report(f"predict, {work}", count, seconds)

        script = bench.model, bench.scratch / "matrix.pt", folder
        seconds = {n: bench.module(baselines.__name__, n, *script) for n in ("readme", "tuned")}
        command = "classify", folder, "--classifier", saved, "--format=jsonl", *bench.settings
        seconds["ours"] = bench.module("prefer_fast", *command)
        report(f"prefer-fast classify, {work}, with start-up", count, seconds)


def beside_openvino(bench: Bench) -> None:
    """OpenVINO is given pixels that are already decoded, and the better of its two modes."""
    if not openvino_tower.runs_on(bench.encoder.device):
        bench.report("beside OpenVINO", not_measured="(needs a CPU, openvino and nncf)")
        return
    paths = sorted(jpegs(bench, 32, (500, 375)).iterdir())
    model, preprocess = baselines.load(bench.model, bench.encoder.device)
    pixels, dtype = baselines.pixels_of(paths, preprocess), bench.encoder.image_dtype
    tower = image_tower(model.requires_grad_(False), bench.encoder.device, dtype)
    batches = pixels.contiguous(memory_format=torch.channels_last).split(16)
    works: dict[str, Callable[[], object]] = {
        "files": partial(bench.encoder.embed_images, paths),
        "tower": lambda: list(map(tower, batches)),
    }
    rivals = openvino_tower.rivals(model.visual, pixels, dtype)
    for name, modes in rivals.items():
        works |= {f"{name} {mode}": partial(rival, pixels) for mode, rival in modes.items()}
    seconds = bench.race(works, rounds=7)
    for name, modes in rivals.items():
        theirs = min(seconds[f"{name} {mode}"] for mode in modes)
        bench.report(
            f"{dtype} beside OpenVINO's {name}",
            images_a_second=len(paths) / seconds["files"],
            their_images_a_second=len(paths) / theirs,
            times_theirs_with_our_decoding=theirs / seconds["files"],
            times_theirs_towers_alone=theirs / seconds["tower"],
        )


def one_picture(bench: Bench) -> None:
    saved = bench.scratch / "classifier"
    Classifier.build(imagenet_names(345), bench.encoder, progress=False).save(saved)
    command = "classify", jpegs(bench, 1, (500, 375)), "--classifier", saved, *bench.settings
    seconds = bench.module("prefer_fast", *command, rounds=5)
    bench.report("prefer-fast classify, one picture, with start-up", seconds=seconds)


def help_text(bench: Bench) -> None:
    bench.report("prefer-fast --help", seconds=bench.module("prefer_fast", "--help", rounds=9))


def loading(bench: Bench) -> None:
    """A million classes, made by repeating real ones, read from the page cache."""
    path, vocabulary = bench.scratch / "million", Vocabulary(made_up_labels(1_000_000))
    for keep in (None, 0.1, 0.5):
        few = Classifier.build(imagenet_names(50), bench.encoder, keep=keep).contents
        rows = torch.arange(len(vocabulary)) % len(few.vocabulary)
        weights, counts = few.weights.rows(rows), few.counts[rows]
        Classifier(replace(few, vocabulary=vocabulary, weights=weights, counts=counts)).save(path)
        read, _ = bench.timed(lambda: len(path.read_bytes()), rounds=5)
        load, _ = bench.timed(lambda: len(Classifier.load(path)), rounds=5)
        predict = partial(Classifier.load(path).predict_embeddings, few.centre)
        first, later = (bench.timed(predict)[0] for _ in range(2))
        bench.report(
            f"load 1,000,000 classes, keep={keep}",
            MB=path.stat().st_size / 1e6,
            seconds=load,
            times_reading_its_bytes=load / read,
            more_seconds_for_the_first_image=first - later,
        )
