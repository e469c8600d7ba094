"""How fast a classifier starts and gets through images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.pipeline import baselines
from benchmarks.pipeline.bench import Bench
from benchmarks.pipeline.building import imagenet_names, made_up_labels
from prefer_fast import Classifier, Vocabulary


def _jpegs(bench: Bench, count: int, size: tuple[int, int]) -> Path:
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
        folder = _jpegs(bench, count, size)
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


def agreement(bench: Bench) -> None:
    """Top-1 against float32 open_clip, on real pictures."""
    if bench.data is None:
        bench.report("agreement", not_measured="(needs --data)")
        return
    paths = sorted(bench.data.glob("images/PACS/*/*/*"))
    model, preprocess = baselines.load(bench.model, bench.encoder.device)
    with torch.no_grad():
        pixels = torch.stack([preprocess(Image.open(path)) for path in paths])
        exact = torch.cat([model.encode_image(b.to(bench.encoder.device)) for b in pixels.split(8)])
    ours = bench.encoder.embed_images(paths).embeddings
    for labels in (sorted({p.parent.name for p in paths}), bench.data / "labels/domainnet_345.txt"):
        classifier = Classifier.build(labels, bench.encoder, progress=False)
        same = (
            classifier.predict_embeddings(ours, 1)
            .indices[:, 0]
            .eq((exact @ classifier.matrix()).argmax(1).cpu())
        )
        bench.report(f"agreement, {len(classifier)} classes", same=int(same.sum()), of=len(paths))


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
        bench.report(
            f"load 1,000,000 classes, keep={keep}",
            MB=path.stat().st_size / 1e6,
            seconds=load,
            times_reading_its_bytes=load / read,
        )
