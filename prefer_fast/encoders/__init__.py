"""Text and images to unit embeddings, with open_clip's models but without its wasted work."""

from prefer_fast.encoders.encoder import Encoder, ImageBatch, ModelSource
from prefer_fast.encoders.identity import ModelIdentity

__all__ = ["Encoder", "ImageBatch", "ModelIdentity", "ModelSource"]
