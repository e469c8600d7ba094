"""Time `Classifier.adapt` without labels on made-up embeddings, and report its peak memory."""

import argparse
import resource
import time

import torch
from torch.nn.functional import normalize

from prefer_fast import Classifier, Vocabulary, ops
from prefer_fast.classifier.state import Contents
from prefer_fast.encoders import ModelIdentity

CHANNELS = 512
KEPT = 435  # about what the default keeps


def made_up(images: int, classes: int) -> tuple[Classifier, torch.Tensor]:
    """A classifier, and noisy pictures of its classes about a shared mean."""
    torch.manual_seed(0)
    weights = normalize(torch.randn(classes, CHANNELS)) / 2
    contents = Contents(
        vocabulary=Vocabulary(list(map(str, range(classes)))),
        model=ModelIdentity(None, CHANNELS, 100.0, None, []),
        rule=ops.Rule(),
        templates=None,
        weights=ops.pack_weights(weights, dtype=torch.float16),
        counts=torch.full((classes,), KEPT, dtype=torch.int16),
        centre=torch.zeros(CHANNELS),
    )
    pictures = weights[torch.randint(classes, (images,))] + (torch.randn(images, CHANNELS) + 1) / 30
    return Classifier(contents), pictures


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.adapting", description=__doc__)
    parser.add_argument("--images", type=int, default=8_545)
    parser.add_argument("--classes", type=int, default=345)
    options = parser.parse_args()
    classifier, pictures = made_up(options.images, options.classes)
    start = time.perf_counter()
    classifier.adapt(pictures)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    print(
        f"{options.images:,} images, {options.classes:,} classes, {classifier.device}: "
        f"{seconds:.2f} s, and {usage.ru_maxrss * 1024 / 1e9:.2f} GB for the whole process"
    )


if __name__ == "__main__":
    main()
