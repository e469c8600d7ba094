"""The best k of each row, with ties going to the lower index."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefer_fast.errors import PreferError
from prefer_fast.ops.inputs import as_count

_LOWEST = np.array(np.finfo(np.float32).min)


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
    if values.is_cpu:
        columns = torch.from_numpy(_best_places(values.numpy(), k) % values.shape[1])
    else:
        columns = _best_by_keys(values, k)
    return values.gather(1, columns), columns


def _best_places(values: np.ndarray, k: int) -> np.ndarray:
    """Where [B, k] the best are in the flattened values."""
    batch, width = values.shape
    if k > 8 or values.size > 1 << 18:
        # None of the k best is below the kth best group's maximum.
        floors = largest(group_maxima(torch.from_numpy(values), k), k)[:, :1]
        places = np.flatnonzero(~(values < floors))  # so as to keep NaN
        return places[best_entries(places // width, values.take(places), np.arange(batch), k)]
    # One by one: NumPy's argmax is vectorised, and takes the first of equals.
    # A real minus infinity must still beat the columns already taken.
    rest = np.maximum(values, _LOWEST, order="C")
    flat, starts = rest.ravel(), np.arange(0, values.size, width)
    taken = []
    for _ in range(k):
        taken.append(place := rest.argmax() if batch == 1 else rest.argmax(1) + starts)
        flat[place] = -np.inf
    return np.array(taken).reshape(k, batch).T.copy()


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
    # The best class's probability is at least 1/n, so the normaliser follows from it without loss.
    softmax = logits.softmax(1)
    if not logits.is_cpu:
        best, columns = best_columns(logits, k)
        probabilities = softmax.gather(1, columns)
        return TopK(columns, best, probabilities, best[:, 0] - probabilities[:, 0].log())
    # The same in NumPy, whose small operations take a third of the time.
    array = logits.numpy()
    places = _best_places(array, min(k, array.shape[1]))
    top, shares = array.take(places), softmax.numpy().take(places)
    fields = places % array.shape[1], top, shares, top[:, 0] - np.log(shares[:, 0])
    return TopK._make(map(torch.from_numpy, fields))


def merge_topk(parts: Sequence[TopK], k: int) -> TopK:
    """The best k overall, from the best k of ascending ranges of classes with global indices."""
    k = as_count("k", k)
    if len({(len(part.indices), part.indices.device) for part in parts}) != 1:
        raise PreferError("merge_topk needs one or more parts for the same images, on one device")
    logits, columns = best_columns(torch.cat([part.logits for part in parts], 1), k)
    indices = torch.cat([part.indices for part in parts], 1).gather(1, columns)
    normaliser = torch.stack([part.log_normaliser for part in parts], 1).logsumexp(1)
    return TopK(indices, logits, (logits - normaliser[:, None]).exp(), normaliser)
