"""Turn a list of labels into a CLIP classifier that holds up under domain shift."""

from importlib import import_module
from typing import TYPE_CHECKING

from prefer_fast.errors import PreferError

if TYPE_CHECKING:
    from prefer_fast.classifier.api import Classifier
    from prefer_fast.classifier.prediction import Prediction
    from prefer_fast.encoders import Encoder, EncoderProtocol
    from prefer_fast.images import find_images
    from prefer_fast.jobs.classify import classify_files
    from prefer_fast.jobs.embed import embed_files
    from prefer_fast.labels import Vocabulary, read_labels
    from prefer_fast.ops import (
        GroupTopK,
        Selection,
        TopK,
        channel_scores,
        group_classes,
        grouped_topk,
        masked_logits,
        masked_topk,
        pack_weights,
        select_channels,
    )
    from prefer_fast.prompts.generate import generate_prompts

__all__ = [
    "Classifier",
    "Encoder",
    "EncoderProtocol",
    "GroupTopK",
    "Prediction",
    "PreferError",
    "Selection",
    "TopK",
    "Vocabulary",
    "channel_scores",
    "classify_files",
    "embed_files",
    "find_images",
    "generate_prompts",
    "group_classes",
    "grouped_topk",
    "masked_logits",
    "masked_topk",
    "pack_weights",
    "read_labels",
    "select_channels",
]

# Names load on first use: `--help` must not wait for torch, nor the tensor API for Pillow.
_HOMES = {
    "Classifier": "classifier.api",
    "Prediction": "classifier.prediction",
    "Encoder": "encoders",
    "EncoderProtocol": "encoders",
    "classify_files": "jobs.classify",
    "embed_files": "jobs.embed",
    "find_images": "images",
    "Vocabulary": "labels",
    "read_labels": "labels",
    "generate_prompts": "prompts.generate",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f"{__name__}.{_HOMES.get(name, 'ops')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
