"""The best k of each row, with ties going to the lower index."""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np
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
    if values.shape[1] <= max(2 * k, 16):
        best, columns = values.sort(dim=1, descending=True, stable=True)
    elif values.is_cpu and k <= 8 and values.numel() <= 1 << 18:
        columns = _best_one_by_one(values, k)
        best = values.gather(1, columns)
    elif values.is_cpu:
        # torch.topk breaks ties at will, so take one more and redo the rows that show a tie.
        best, columns = _any_best(values, k + 1)
        found = best.numpy()
        ties = found[:, 1:] == found[:, :-1]
        if ties.any():
            rows = torch.from_numpy(ties.any(1))
            columns[rows] = _best_by_keys(values[rows], k + 1)
    else:
        columns = _best_by_keys(values, k)
        best = values.gather(1, columns)
    if best.shape[1] <= k:
        return best, columns
    return best.narrow_copy(1, 0, k), columns.narrow_copy(1, 0, k)


def _best_one_by_one(values: Tensor, k: int) -> Tensor:
    """The columns of the k best. NumPy's argmax is vectorised, and takes the first of equals."""
    # A real minus infinity must still beat the columns already taken.
    rest = np.maximum(values.numpy(), np.finfo(np.float32).min)
    rows, columns = np.arange(len(rest)), np.empty((len(rest), k), np.int64)
    for rank in range(k):
        columns[:, rank] = found = rest.argmax(1)
        rest[rows, found] = -np.inf
    return torch.from_numpy(columns)


def _any_best(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`, but cheaper on a CPU: the k best values lie in the k groups with the best maxima."""
    batch, width = values.shape
    size = min(64, isqrt(width // k))
    if size < 8 or batch * width < 1 << 15:
        return values.topk(k)
    groups = width // size
    # A group's members lie far apart, which makes its maximum an element-wise operation.
    maxima = values[:, : groups * size].unflatten(1, (size, groups)).amax(1)
    winners = maxima.topk(k, sorted=False).indices
    members = (winners[:, :, None] + torch.arange(0, groups * size, groups, device="cpu")).flatten(
        1
    )
    members = torch.cat(
        [members, torch.arange(groups * size, width, device="cpu").expand(batch, -1)], 1
    )
    best, places = values.gather(1, members).topk(k)
    return best, members.gather(1, places)


def _best_by_keys(values: Tensor, k: int) -> Tensor:
    """The columns of the k best, ranked by integers that hold both value and column."""
    bits = values.view(torch.int32)
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long().bitwise_left_shift_(32)
    return keys.sub_(torch.arange(values.shape[1], device=values.device)).topk(k).indices


def topk_of_logits(logits: Tensor, k: int) -> TopK:
    """From scaled float32 logits [B, n]."""
    best, columns = best_columns(logits, k)
    probabilities = logits.softmax(1).gather(1, columns)
    # The best class's probability is at least 1/n, so this loses nothing and saves a pass.
    normaliser = best.select(1, 0) - probabilities.select(1, 0).log()
    return TopK(columns, best, probabilities, normaliser)


def merge_topk(parts: Sequence[TopK], k: int) -> TopK:
    """The best k overall, from the best k of ascending ranges of classes with global indices."""
    k = as_count("k", k)
    if len({(len(part.indices), part.indices.device) for part in parts}) != 1:
        raise PreferError("merge_topk needs one or more parts for the same images, on one device")
    logits, columns = best_columns(torch.cat([part.logits for part in parts], 1), k)
    indices = torch.cat([part.indices for part in parts], 1).gather(1, columns)
    normaliser = torch.stack([part.log_normaliser for part in parts], 1).logsumexp(1)
    return TopK(indices, logits, (logits - normaliser[:, None]).exp(), normaliser)
