"""faiss's exhaustive searches, which are optional baselines on a CPU. They compute no softmax."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

# Each one's scalar quantizer, and its bytes for a weight.
INDEXES = {
    "faiss_flat": (None, 4),
    "faiss_fp16": ("QT_fp16", 2),
    "faiss_sq8": ("QT_8bit", 1),
    "faiss_split": ("QT_fp16", 2),
}


def indexes_for(batch: int) -> list[str]:
    """Quantized indexes take one image at a time, so they are far behind on long batches.

    They also give each image one thread. `faiss_split` gives each thread a run of the classes.
    """
    names = ["faiss_flat", "faiss_fp16", "faiss_sq8"] if batch <= 32 else ["faiss_flat"]
    return [*names, "faiss_split"] if batch < torch.get_num_threads() else names


class Index:
    def __init__(self, name: str, weights: Tensor) -> None:
        faiss: Any = import_module("faiss")

        self.name, self.weights = name, weights
        quantizer, width = INDEXES[name]
        self.nbytes, channels = weights.numel() * width, weights.shape[1]
        faiss.omp_set_num_threads(torch.get_num_threads())

        def empty() -> Any:
            if quantizer is None:
                return faiss.IndexFlatIP(channels)
            kind = getattr(faiss.ScalarQuantizer, quantizer)
            return faiss.IndexScalarQuantizer(channels, kind, faiss.METRIC_INNER_PRODUCT)

        self.index = empty()
        if name == "faiss_split":
            self.index = faiss.IndexShards(channels, True, True)
            for _ in range(torch.get_num_threads()):
                self.index.add_shard(empty())
        matrix = weights.float().numpy()
        self.index.train(matrix)
        self.index.add(matrix)

    def __deepcopy__(self, memo: object) -> "Index":
        return Index(self.name, self.weights)


def search(images: Tensor, index: Index, k: int) -> Tensor:
    """The k best classes [B, k] of float32 images."""
    return torch.from_numpy(index.index.search(images.numpy(), k)[1])
