"""The best k of each row, with ties going to the lower index."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prefer_fast.errors import PreferError
from prefer_fast.ops.inputs import as_count


class TopK(NamedTuple):
    indices: Tensor  # int64 [B, k], best first
    logits: Tensor  # float32 [B, k], with the scale applied
    probabilities: Tensor  # float32 [B, k], of a softmax over all classes
    log_normaliser: Tensor  # float32 [B], the log-sum-exp over all classes


def best_columns(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of float32 [B, n] and their columns, in descending order."""
    best, columns = values.sort(dim=1, descending=True, stable=True)
    return best[:, :k], columns[:, :k]


def merge_topk(parts: Sequence[TopK], k: int) -> TopK:
    """The best k overall, from the best k of ascending ranges of classes with global indices."""
    k = as_count("k", k)
    if len({(len(part.indices), part.indices.device) for part in parts}) != 1:
        raise PreferError("merge_topk needs one or more parts for the same images, on one device")
    logits, columns = best_columns(torch.cat([part.logits for part in parts], 1), k)
    indices = torch.cat([part.indices for part in parts], 1).gather(1, columns)
    normalisers = torch.stack([part.log_normaliser for part in parts], 1)
    shares = normalisers.softmax(1).split(1, 1)
    weighted = [part.probabilities * share for part, share in zip(parts, shares, strict=True)]
    probabilities = torch.cat(weighted, 1).gather(1, columns)
    return TopK(indices, logits.contiguous(), probabilities, normalisers.logsumexp(1))
