"""The best k of each row, with ties going to the lower index."""

from collections.abc import Sequence
from math import ceil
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
    k = min(k, values.shape[1])
    if not values.is_cpu:
        columns = _best_by_keys(values, k)
    elif k <= 8 and values.numel() <= 1 << 18:
        columns = _best_one_by_one(values, k)
    else:
        columns = _best_of_shortlist(values, k)
    return values.gather(1, columns), columns


def _best_one_by_one(values: Tensor, k: int) -> Tensor:
    """The columns of the k best. NumPy's argmax is vectorised, and takes the first of equals."""
    # A real minus infinity must still beat the columns already taken.
    rest = np.maximum(values.numpy(), np.finfo(np.float32).min)
    rows, columns = np.arange(len(rest)), np.empty((len(rest), k), np.int64)
    for rank in range(k):
        columns[:, rank] = found = rest.argmax(1)
        rest[rows, found] = -np.inf
    return torch.from_numpy(columns)


def _best_of_shortlist(values: Tensor, k: int) -> Tensor:
    """The columns of the k best, none of which is below the kth best group's maximum."""
    floors = largest(group_maxima(values, k), k)[:, :1]
    array = values.numpy()
    rows, columns = true_entries(~(array < floors))  # so as to keep NaN
    return torch.from_numpy(
        columns[best_entries(rows, array[rows, columns], np.arange(len(array)), k)]
    )


def group_maxima(values: Tensor, k: int) -> np.ndarray:
    """The maxima [B, groups] of groups of columns: enough of them that the k best seldom share."""
    groups = 64 * ceil(k / 16)
    size = values.shape[1] // groups
    if size < 2:
        return values.numpy()
    # A group's members lie far apart, which makes its maximum an element-wise operation.
    maxima = values[:, : size * groups].unflatten(1, (size, groups)).amax(1)
    return np.concatenate([maxima.numpy(), values.numpy()[:, size * groups :]], 1)


def largest(values: np.ndarray, k: int) -> np.ndarray:
    """Each row's k largest, with the least of them first."""
    return np.partition(values, -k, axis=1)[:, -k:]


def true_entries(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`nonzero`, which NumPy does ten times as fast in one dimension."""
    return np.divmod(np.flatnonzero(chosen), chosen.shape[1])


def best_entries(rows: np.ndarray, values: np.ndarray, wanted: np.ndarray, k: int) -> np.ndarray:
    """Where [B, k] in a list of entries each wanted row's k best are. The first of equals wins."""
    order = np.lexsort((-np.fmin(values, np.inf), rows))  # NaN ranks first, as in torch
    return order[np.searchsorted(rows[order], wanted)[:, None] + np.arange(k)]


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
