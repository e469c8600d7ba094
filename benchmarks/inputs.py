"""The images and weights that `benchmarks.throughput` scores: random ones, or real ones."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

import prefer_fast


def unit_rows(count: int, channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    rows = torch.empty(count, channels, dtype=dtype, device=device)
    for piece in rows.split(1 << 16):
        piece.copy_(normalize(torch.randn_like(piece, dtype=torch.float32)))
    return rows


def keep_largest(weights: Tensor, share: float) -> Tensor:
    """Zero, in place, all but the largest `share` of each class's channels."""
    dropped = weights.shape[1] - max(1, round(share * weights.shape[1]))
    for piece in weights.split(1 << 16):
        piece.scatter_(1, piece.abs().topk(dropped, largest=False, sorted=False).indices, 0)
    return weights


class RealInputs(NamedTuple):
    weights: Tensor  # float32 [C, F]
    images: Tensor  # float32 [N, F]

    @classmethod
    def read(cls, classifier: Path, embeddings: Path) -> "RealInputs":
        weights = prefer_fast.Classifier.load(classifier, device="cpu").contents.weights.dense()
        return cls(weights, normalize(torch.from_numpy(np.load(embeddings)["embeddings"]).float()))

    def draw(
        self, batch: int, classes: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Images and weights. Classes beyond the real ones are blends of two of them."""
        real = len(self.weights)
        weights = self.weights.new_empty(classes, self.weights.shape[1], dtype=dtype)
        first, *others = weights.split(real)
        first.copy_(self.weights[torch.randperm(real)[:classes].sort().values])
        for piece in others:
            piece.copy_(self.weights[torch.randint(real, (2, len(piece)))].sum(0) * 0.5**0.5)
        images = self.images[torch.randint(len(self.images), (batch,))]
        return images.to(device, dtype), weights.to(device)
