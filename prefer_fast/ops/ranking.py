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


def empty_topk(images: Tensor, k: int | torch.SymInt) -> TopK:
    logits = images.new_empty((images.shape[0], k), dtype=torch.float32)
    indices = torch.empty_like(logits, dtype=torch.int64)
    return TopK(indices, logits, torch.empty_like(logits), logits.new_empty(images.shape[0]))


def best_columns(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of float32 [B, n], or all n, and their columns, in descending order."""
    k = min(k, values.shape[1])
    if values.is_cpu:  # a GPU would have to wait to learn whether there are ties
        best, columns = values.topk(min(k + 1, values.shape[1]))
        if (best.diff() < 0).all():
            return best[:, :k].contiguous(), columns[:, :k].contiguous()
    # Integers that hold both value and column, with NaN first.
    bits = values.nan_to_num(torch.inf, torch.inf, -torch.inf).view(torch.int32)
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long().bitwise_left_shift_(32)
    columns = keys.sub_(torch.arange(values.shape[1], device=values.device)).topk(k).indices
    return values.gather(1, columns), columns


def topk_of_logits(logits: Tensor, k: int) -> TopK:
    """From scaled float32 logits [B, n]."""
    best, columns = best_columns(logits, k)
    probabilities = logits.softmax(1).gather(1, columns)
    # The best class's probability is at least 1/n, so the normaliser follows from it without loss.
    return TopK(columns, best, probabilities, best[:, 0] - probabilities[:, 0].log())


def merge_topk(parts: Sequence[TopK], k: int) -> TopK:
    """The best k overall, from the best k of ascending ranges of classes with global indices."""
    k = as_count("k", k)
    if len({(len(part.indices), part.indices.device) for part in parts}) != 1:
        raise PreferError("merge_topk needs one or more parts for the same images, on one device")
    logits, columns = best_columns(torch.cat([part.logits for part in parts], 1), k)
    indices = torch.cat([part.indices for part in parts], 1).gather(1, columns)
    normaliser = torch.stack([part.log_normaliser for part in parts], 1).logsumexp(1)
    return TopK(indices, logits, (logits - normaliser[:, None]).exp(), normaliser)
