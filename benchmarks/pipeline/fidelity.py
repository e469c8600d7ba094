"""How far a precision moves embeddings and answers from float32's, on real data."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.pipeline import baselines, openvino_tower
from benchmarks.pipeline.bench import Bench
from prefer_fast import Classifier


def _best(classifier: Classifier, embeddings: Tensor) -> Tensor:
    return classifier.predict_embeddings(embeddings, 1).indices[:, 0]


def of_images(bench: Bench) -> None:
    """Our image tower and OpenVINO's, against float32 open_clip on PACS pictures."""
    if bench.data is None:
        bench.report("image fidelity", not_measured="(needs --data)")
        return
    paths, device = sorted(bench.data.glob("images/PACS/*/*/*")), bench.encoder.device
    model, preprocess = baselines.load(bench.model, device)
    pixels = baselines.pixels_of(paths, preprocess)
    with torch.no_grad():
        exact = normalize(torch.cat([model.encode_image(b.to(device)) for b in pixels.split(8)]))
    found = {"ours": bench.encoder.embed_images(paths).embeddings}
    if openvino_tower.runs_on(device):
        # Its int8 is calibrated on a quarter of these very pictures.
        rivals = openvino_tower.rivals(model.visual, pixels[::4], bench.encoder.image_dtype)
        for name, modes in rivals.items():
            found[f"OpenVINO's {name}"] = normalize(modes["THROUGHPUT"](pixels))

    names, float32 = sorted({path.parent.name for path in paths}), bench.another_encoder("float32")
    truth = torch.tensor([names.index(path.parent.name) for path in paths])
    few, many = (
        Classifier.build(labels, float32, progress=False)
        for labels in (names, bench.data / "labels/domainnet_345.txt")
    )
    for name, embeddings in found.items():
        bench.report(
            f"{len(paths)} pictures, {name}",
            mean_cosine=f"{(embeddings * exact).sum(1).mean():.5f}",
            same_of_7_classes=int(_best(few, embeddings).eq(_best(few, exact)).sum()),
            same_of_345_classes=int(_best(many, embeddings).eq(_best(many, exact)).sum()),
            right=int(_best(few, embeddings).eq(truth).sum()),
            right_in_float32=int(_best(few, exact).eq(truth).sum()),
        )


def of_text(bench: Bench) -> None:
    """Classifiers built in this precision and in float32, on stored image embeddings."""
    architecture = bench.model.partition("/")[0].removesuffix("-quickgelu")
    files = sorted(bench.data.glob(f"embeddings/*.{architecture}.npz")) if bench.data else []
    if not files or bench.encoder.text_dtype == torch.float32:
        bench.report("text fidelity", not_measured="(needs --data and another --precision)")
        return
    encoders = bench.encoder, bench.another_encoder("float32")
    for file in files:
        stored = np.load(file)
        names, truth = stored["class_names"].tolist(), torch.from_numpy(stored["labels"])
        texts = [encoder.embed_templates(names, "a photo of a {}") for encoder in encoders]
        ours, exact = (
            _best(Classifier.build(names, encoder, progress=False), stored["embeddings"]).eq(truth)
            for encoder in encoders
        )
        bench.report(
            f"{file.name.partition('.')[0]}, {len(truth):,} images",
            mean_cosine=f"{(texts[0] * texts[1]).sum(2).mean():.5f}",
            accuracy=100 * float(ours.float().mean()),
            accuracy_in_float32=100 * float(exact.float().mean()),
        )
