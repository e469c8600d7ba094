"""How fast labels become a classifier."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import open_clip
import torch

from benchmarks.pipeline import baselines
from benchmarks.pipeline.bench import Bench
from prefer_fast import Classifier, Encoder
from prefer_fast.choices import Precision
from prefer_fast.encoders.precision import attention_dtype
from prefer_fast.prompts.files import read_prompts
from prefer_fast.prompts.templates import CLASS_TEMPLATE, as_templates


def imagenet_names(count: int) -> list[str]:
    return random.Random(0).sample(sorted(set(open_clip.IMAGENET_CLASSNAMES)), count)


def made_up_labels(count: int) -> list[str]:
    """Pairs of words from ImageNet's names, so that a label costs the same at any count."""
    words = sorted({w for name in open_clip.IMAGENET_CLASSNAMES for w in name.lower().split()})
    pairs = random.Random(0).sample(range(len(words) ** 2), count)
    return [f"{words[pair // len(words)]} {words[pair % len(words)]}" for pair in pairs]


def _cold_encoder(bench: Bench, precision: Precision | None = None) -> Encoder:
    """Ready to run, but having tokenized none of the labels."""
    encoder = bench.another_encoder(precision)
    Classifier.build(["warm", "up"], encoder, progress=False)
    return encoder


def _compare(
    bench: Bench, work: str, names: list[str], templates: Sequence[Any], **options: Any
) -> float:
    """Time ours and open_clip's builders on the same prompts. Returns open_clip's seconds."""
    device, dtype = bench.encoder.device, bench.encoder.text_dtype
    model = baselines.load(bench.model, device)[0].to(attention_dtype(dtype))
    build: Callable[..., Classifier] = partial(Classifier.build, names, progress=False, **options)
    encoders = [_cold_encoder(bench) for _ in range(3)]
    ours, _ = bench.timed(lambda: build(encoders.pop()), rounds=3)
    expected = build(bench.encoder, method="ensemble", weights="float32").matrix()

    seconds, errors = [], []
    for tower in (model, baselines.TrimmedText(model)):
        builder = partial(baselines.zero_shot_matrix, tower, templates=templates, device=device)
        builder(names[:1], classes=1)
        # 10 classes a batch is open_clip's default; a GPU needs more to be busy.
        taken, matrix = bench.timed(partial(builder, names, classes=128 if bench.on_gpu else 10))
        seconds.append(taken)
        errors.append(float((matrix - expected).abs().max()))
    if max(errors) > (1e-5 if dtype == torch.float32 else 3e-2):
        raise SystemExit(f"{work}: the classifiers differ by {max(errors)}")
    bench.report(
        f"{work}, {len(names):,} classes, {dtype}",
        seconds=ours,
        open_clip_seconds=seconds[0],
        trimmed_seconds=seconds[1],
        times_open_clip=seconds[0] / ours,
        times_trimmed=seconds[1] / ours,
        largest_difference=max(errors),
    )
    return seconds[0]


def with_bank(bench: Bench) -> None:
    for count in (7, 345):
        names = imagenet_names(count)
        baseline = _compare(bench, "build", names, [CLASS_TEMPLATE, *as_templates(None)])
        arguments = bench.label_file(names), "-o", bench.scratch / "built", *bench.settings
        seconds = bench.module("prefer_fast", "build", *arguments, rounds=3)
        bench.report(
            f"prefer-fast build, {count} classes, with start-up",
            seconds=seconds,
            times_open_clip_without_start_up=baseline / seconds,
        )


def with_sentences(bench: Bench) -> None:
    if bench.data is None:
        bench.report("build from CuPL", not_measured="(needs --data)")
        return
    cupl = read_prompts(bench.data / "prompts/cupl_imagenet_base.json")
    # open_clip's builder needs the same number of sentences for every class.
    full = sorted(name for name, sentences in cupl.items() if len(sentences) >= 30)
    prompts = {name: cupl[name][:30] for name in random.Random(0).sample(full, 100)}
    templates = [CLASS_TEMPLATE, *(lambda name, n=n: prompts[name][n] for n in range(30))]
    _compare(bench, "build from CuPL", list(prompts), templates, prompts=prompts)


def over_float32(bench: Bench) -> None:
    """Every 48th class of ImageNet-21k: a build's time is in proportion to its labels."""
    if bench.data is None or bench.encoder.text_dtype == torch.float32:
        bench.report("build over float32", not_measured="(needs --data and another --precision)")
        return
    labels = (bench.data / "labels/imagenet21k_lemmas.txt").read_text().splitlines()[::48]
    build = partial(Classifier.build, bench.label_file(labels), progress=False)
    encoders = {"ours": _cold_encoder(bench), "float32": _cold_encoder(bench, "float32")}
    seconds = bench.race({name: partial(build, own) for name, own in encoders.items()}, rounds=3)
    bench.report(
        f"build, {len(labels)} classes of ImageNet-21k, {bench.encoder.text_dtype}",
        seconds=seconds["ours"],
        times_float32=seconds["float32"] / seconds["ours"],
    )


def growth(bench: Bench) -> None:
    for count in (2_000, 20_000):
        labels = bench.label_file(made_up_labels(count))
        seconds, peak = bench.command_with_memory(
            "build", labels, "-o", bench.scratch / "built", *bench.settings
        )
        bench.report(f"prefer-fast build, {count:,} labels", seconds=seconds, peak_host_MB=peak)


def million(bench: Bench) -> None:
    if not bench.on_gpu:
        bench.report("build, 1,000,000 labels", not_measured="(needs a GPU)")
        return
    labels, encoder = made_up_labels(1_000_000), _cold_encoder(bench)
    torch.cuda.reset_peak_memory_stats(encoder.device)
    seconds, _ = bench.timed(lambda: Classifier.build(labels, encoder))
    peak = torch.cuda.max_memory_allocated(encoder.device) / 1e6
    bench.report("build, 1,000,000 labels", seconds=seconds, peak_GPU_MB=peak)
    seconds, peak = bench.command_with_memory(
        "build", bench.label_file(labels), "-o", bench.scratch / "built", *bench.settings
    )
    bench.report("prefer-fast build, 1,000,000 labels", seconds=seconds, peak_host_MB=peak)
