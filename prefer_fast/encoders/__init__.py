"""Text and images to unit embeddings, with open_clip's models but without its wasted work."""

from prefer_fast.encoders.choosing import ModelSource, as_encoder, device_for
from prefer_fast.encoders.encoder import Encoder, ImageBatch
from prefer_fast.encoders.identity import ModelIdentity
from prefer_fast.encoders.own_encoders import EncoderProtocol

__all__ = [
    "Encoder",
    "EncoderProtocol",
    "ImageBatch",
    "ModelIdentity",
    "ModelSource",
    "as_encoder",
    "device_for",
]
