"""The same pictures from a folder, from shards and tables, and from a stream."""

import io
import json
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file

from benchmarks.pipeline.bench import Bench
from benchmarks.pipeline.building import imagenet_names, made_up_labels
from benchmarks.pipeline.classifying import jpegs
from prefer_fast import Classifier, Encoder, classify_files, embed_files, find_images

_USUAL_SHARD = 10_000
_TINY_MODEL = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16},
    "text_cfg": {"width": 32, "heads": 1, "layers": 1},
}


def _write_tar(path: Path, pictures: Iterable[bytes]) -> None:
    """As img2dataset does: three files a sample, each with an extended header."""
    with tarfile.open(path, "w") as archive:
        for number, picture in enumerate(pictures):
            for suffix, data in (("jpg", picture), ("json", b"{}"), ("txt", b"a caption")):
                info = tarfile.TarInfo(f"{number:09}.{suffix}")
                info.size, info.mtime = len(data), 0.5
                archive.addfile(info, io.BytesIO(data))


def _write_zip(path: Path, pictures: Iterable[bytes]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for number, picture in enumerate(pictures):
            archive.writestr(f"{number:09}.jpg", picture)


def _write_parquet(path: Path, pictures: Iterable[bytes]) -> None:
    column = pa.array(pictures, pa.large_binary())
    pq.write_table(pa.table({"jpg": column}), path, _USUAL_SHARD, use_dictionary=False)


_WRITERS = {"tar": _write_tar, "zip": _write_zip, "parquet": _write_parquet}


def _pictures(bench: Bench) -> Path:
    return bench.data / "images/PACS" if bench.data else jpegs(bench, 140, (227, 227))


def _top_labels(classifier: Classifier, output: Path, *inputs: Path, **options: Path) -> list[str]:
    classify_files(inputs, classifier, output, k=1, progress=False, path_list=options.get("paths"))
    return [row["labels"][0] for row in json.loads(output.read_text())]


def routes(bench: Bench) -> None:
    """Rounds are interleaved, and every route must give the folder's answers."""
    classifier = Classifier.build(imagenet_names(345), bench.encoder, progress=False)
    files, scratch = find_images(_pictures(bench)) * (64 if bench.on_gpu else 1), bench.scratch
    (scratch / "list").write_text("\n".join(map(str, files)))
    pq.write_table(pa.table({"path": list(map(str, files))}), scratch / "paths.parquet")
    embed_files(files, scratch / "embeddings.parquet", bench.encoder, progress=False)
    classify = partial(_top_labels, classifier, scratch / "results.json")

    def stream() -> list[str]:
        batches = classifier.predict_batches(map(Path.read_bytes, files), 1)
        return [labels[0] for batch in batches for labels in batch.labels]

    runs: dict[str, Callable[[], list[str]]] = {"files": partial(classify, *files)}
    for kind, write in _WRITERS.items():
        write(scratch / f"shard.{kind}", map(Path.read_bytes, files))
        runs[kind] = partial(classify, scratch / f"shard.{kind}")
    runs["a list of paths"] = partial(classify, paths=scratch / "list")
    runs["a stream of bytes"] = stream
    for kind in ("paths", "embeddings"):
        runs[f"parquet of {kind}"] = partial(classify, scratch / f"{kind}.parquet")
    laps = [{name: bench.timed(run) for name, run in runs.items()} for _ in range(3)]
    best = {name: min(lap[name][0] for lap in laps) for name in runs}
    for name, seconds in best.items():
        same = sum(map(str.__eq__, laps[0][name][1], laps[0]["files"][1]))
        rate, ratio = len(files) / seconds, best["files"] / seconds
        bench.report(name, images_a_second=rate, times_files=ratio, same=same, of=len(files))


def shard_memory(bench: Bench) -> None:
    """With a model so small that reading and decoding are all the work."""
    model, saved = bench.scratch / "tiny", bench.scratch / "tiny.safetensors"
    model.mkdir()
    (model / "open_clip_config.json").write_text(json.dumps({"model_cfg": _TINY_MODEL}))
    save_file(open_clip.CLIP(**_TINY_MODEL).state_dict(), model / "open_clip_model.safetensors")
    Classifier.build(imagenet_names(7), model, progress=False).save(saved)
    pictures = [path.read_bytes() for path in find_images(jpegs(bench, 99, (96, 96)))]
    for kind, write in _WRITERS.items():
        for count in (_USUAL_SHARD, 10 * _USUAL_SHARD):
            write(shard := bench.scratch / f"large.{kind}", islice(cycle(pictures), count))
            command = "classify", shard, "--classifier", saved, "--format=jsonl"
            seconds, megabytes = bench.command_with_memory(*command)
            size = shard.stat().st_size / 1e6
            bench.report(f"{kind} of {count:,}", MB=size, seconds=seconds, peak_MB=megabytes)


def own_embeddings(bench: Bench, sizes: Sequence[int] = (1_000, 30_000)) -> None:
    """`from_embeddings` on a mapped file of 30 domains, beside reading that file."""
    for classes in sizes:
        path, labels = bench.scratch / "domains.npy", made_up_labels(classes)
        np.save(path, torch.randn(classes, 31, 512, dtype=torch.float16).numpy())
        mapped = np.load(path, mmap_mode="r")
        build = partial(Classifier.from_embeddings, device=bench.encoder.device, progress=False)
        seconds, _ = bench.timed(partial(build, labels, mapped[:, 0], mapped[:, 1:]), rounds=3)
        read, _ = bench.timed(path.read_bytes, rounds=3)
        work = f"from_embeddings, {classes:,} classes"
        bench.report(work, seconds=seconds, times_reading_its_bytes=seconds / read)


def transformers_clip(bench: Bench) -> None:
    """ViT-B-16 with random weights, beside transformers' own loop in the same precision."""
    import transformers
    from PIL import Image

    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config={"patch_size": 16})).eval()
    processor, device = transformers.CLIPImageProcessor(), bench.encoder.device
    encoder = Encoder(model, processor=processor, device=device)
    model, files = model.to(device, encoder.image_dtype), find_images(_pictures(bench))

    @torch.inference_mode()
    def theirs(paths: list[Path]) -> None:
        for start in range(0, len(paths), 32):
            pictures = [Image.open(path).convert("RGB") for path in paths[start : start + 32]]
            pixels = processor(pictures, return_tensors="pt")["pixel_values"]
            model.get_image_features(pixels.to(device, encoder.image_dtype))

    seconds = []
    for loop in (encoder.embed_images, theirs):
        loop(files[:8])
        seconds.append(bench.timed(partial(loop, files))[0])
    rate = len(files) / seconds[0]
    bench.report("a CLIPModel", images_a_second=rate, times_transformers=seconds[1] / seconds[0])
