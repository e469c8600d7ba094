"""The one pass over [C, D, F], and each class's choice of channels.

`text` is a contiguous [C, F]; `domains` is [C, D, F] with any strides.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from prefer_kernels.cpu.compiling import Flags2, Floats1, Floats2, Kernel, Longs1, helper
from prefer_kernels.cpu.ranking import BITS
from prefer_kernels.cpu.rows import (
    FLOAT32,
    KINDS,
    address,
    address_of,
    dot,
    empty,
    for_each_kind,
    item_size,
    load_as,
    narrow,
    padded,
    scratch,
    wide_dot,
    widen,
)
from prefer_kernels.cpu.simd import (
    CACHE_LINE,
    LANES,
    exp2,
    floats,
    load,
    maximum,
    prefetch,
    root,
    store,
    total,
)
from prefer_kernels.threads import across_cores, even_spans, threads_for
from prefer_kernels.weights import NOISE_CEILING

Result = TypeVar("Result")

# What the pass makes of a class's moments.
_ENSEMBLE, _SIMILARITY, _VARIANCE, _COMBINED = range(4)
_SCORES = {"similarity": _SIMILARITY, "variance": _VARIANCE, "combined": _COMBINED}
_SORTED_AT_ONCE = 1 << 16  # channels, which stay in the L2 cache


class Rows(NamedTuple):
    """A contiguous [C, F] of any float type."""

    address: int
    kind: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Rows":
        return cls(address(tensor), KINDS[tensor.dtype])


class Domains(NamedTuple):
    address: int
    kind: int
    count: int  # type: ignore[assignment]
    channels: int
    class_stride: int
    domain_stride: int


def _by_classes(work: Callable[[int, int], Result], classes: int, cycles: int) -> list[Result]:
    threads = min(classes, threads_for(cycles))
    return across_cores(
        lambda run: work(run.start, run.stop), even_spans(classes, threads), threads
    )


def _summarise(
    text: Tensor, domains: Tensor, making: int, ensembles: np.ndarray, evidence: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Fills the arrays that are not empty. Returns the mean ensemble and a `NotFinite`."""
    classes, count, channels = domains.shape
    if domains.stride(2) != 1:
        domains = domains.contiguous()
    inputs = Rows.of(text), Domains(*Rows.of(domains), count, channels, *domains.stride()[:2])
    parts = _by_classes(
        lambda *span: _moments(*inputs, making, ensembles, evidence, *span),
        classes,
        domains.numel() // 2,
    )
    sums, finite = zip(*parts, strict=True)
    mean = (np.sum(sums, 0) / classes).astype(np.float32)
    return torch.from_numpy(mean), torch.from_numpy(np.array(not all(finite)))


def _floats(like: Tensor, wanted: bool = True) -> np.ndarray:
    return np.empty(like.shape if wanted else (0, 0), np.float32)


def scores(text: Tensor, domains: Tensor, score: str) -> tuple[Tensor, Tensor]:
    merit = _floats(text)
    _, not_finite = _summarise(text, domains, _SCORES[score], _floats(text, False), merit)
    return torch.from_numpy(merit), not_finite


def select_by_scores(
    text: Tensor, domains: Tensor, score: str, budget: int | None
) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    merit, not_finite = scores(text, domains, score)
    return select(text, merit, None, budget, text.dtype), not_finite


def ensemble(
    text: Tensor, domains: Tensor, with_errors: bool
) -> tuple[tuple[Tensor, Tensor | None, Tensor], Tensor]:
    ensembles, errors = _floats(text), _floats(text, with_errors)
    mean, not_finite = _summarise(text, domains, _ENSEMBLE, ensembles, errors)
    found = torch.from_numpy(ensembles), torch.from_numpy(errors) if with_errors else None, mean
    return found, not_finite


def select_by_errors(
    text: Tensor, domains: Tensor
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], Tensor]:
    (ensembles, errors, centre), not_finite = ensemble(text, domains, with_errors=True)
    assert errors is not None
    return (*select(ensembles, errors, centre, None, text.dtype), centre), not_finite


@Kernel
def _moments(
    text: Rows,
    domains: Domains,
    making: int,
    ensembles: Floats2,
    evidence: Floats2,
    start: int,
    stop: int,
) -> tuple[np.ndarray, bool]:
    """Returns the sum [F] of these classes' ensembles, and whether all their inputs were finite."""
    channels, count = domains.channels, domains.count
    room = scratch(2, padded(channels), np.float32)
    sums, findings = room[0], room[1]
    summed, sizes = np.zeros(channels), floats(0)
    for at in range(start, stop):
        for first in range(0, channels, LANES):
            own = load_as(text.address, text.kind, at * channels + first, channels - first)
            totals, squares = _sum_domains(domains.address, domains.kind, domains, at, first)
            sizes = sizes + (own + totals + squares) * 0  # zero times infinity is NaN
            variances = maximum(squares, 0) * (1 / max(count - 1, 1))
            if making == _ENSEMBLE:
                store(sums, first, totals + own)
                store(findings, first, root(variances * (1 / count)))
            elif making == _SIMILARITY:
                store(findings, first, own * totals)
            else:
                merit = floats(1) if making == _VARIANCE else own * totals
                store(findings, first, merit * exp2(variances * -BITS))
        if len(evidence):
            narrow(findings, channels, address_of(evidence), FLOAT32, at * channels)
        if making == _ENSEMBLE:
            length = max(np.sqrt(dot(sums, sums)), np.float32(1e-12))
            for first in range(0, channels, LANES):
                store(sums, first, load(sums, first) / length)
            narrow(sums, channels, address_of(ensembles), FLOAT32, at * channels)
            for channel in range(channels):
                summed[channel] += sums[channel]
    return summed, total(sizes) == 0


@for_each_kind
def _sum_domains(base: int, kind: int, domains: Domains, own: int, first: int) -> tuple[Any, Any]:
    """A class's sum over domains, and of squared deviations, for LANES channels from `first`."""
    _, _, count, channels, class_stride, domain_stride = domains
    start, size = own * class_stride + first, item_size(kind)
    # Offsets from the first domain keep a small spread beside a large mean.
    origin, sums, squares = load_as(base, kind, start, channels - first), floats(0), floats(0)
    # The next class is fetched in the order of its memory, if it has the usual strides.
    ahead = base + ((own + 1) * class_stride + first * count) * size
    for domain in range(count):
        for line in range(0, LANES * size, CACHE_LINE):
            prefetch(ahead + domain * LANES * size + line)
        offsets = load_as(base, kind, start + domain * domain_stride, channels - first) - origin
        sums, squares = sums + offsets, squares + offsets * offsets
    return origin * count + sums, squares - sums * sums / count


def select(
    embeddings: Tensor,
    evidence: Tensor,
    centre: Tensor | None,
    budget: Tensor | int | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    classes, channels = embeddings.shape
    mask, weights = np.empty((classes, channels), bool), empty((classes, channels), dtype)
    counts = np.empty(classes, np.int64)
    counts[:] = budget.numpy() if isinstance(budget, Tensor) else budget or 0
    origin = np.zeros(channels, np.float32) if centre is None else centre.numpy().copy()
    shared = Rows.of(embeddings), origin, mask, Rows.of(weights), counts
    numbers, step = evidence.numpy(), max(1, _SORTED_AT_ONCE // channels)

    def by_errors(start: int, stop: int) -> None:
        _select(*shared, numbers[start:stop], numbers[:0], start)

    def by_rank(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            merit = numbers[rows] if centre is None else np.abs(embeddings.numpy()[rows] - origin)
            _select(*shared, merit, np.sort(merit), first)  # NumPy's sort is vectorised

    ranked = centre is None or budget is not None
    _by_classes(
        by_rank if ranked else by_errors, classes, embeddings.numel() * (16 if ranked else 2)
    )
    return torch.from_numpy(mask), weights, torch.from_numpy(counts)


@Kernel
def _select(
    embeddings: Rows,
    centre: Floats1,
    mask: Flags2,
    weights: Rows,
    counts: Longs1,
    evidence: Floats2,
    ascending: Floats2,
    first: int,
) -> None:
    """`evidence` is merit if `ascending` has it sorted, and otherwise standard errors.

    `counts` comes with each class's budget, or 0 for the chord rule.
    """
    channels = len(centre)
    signal = scratch(1, padded(channels), np.float32)[0]
    for row in range(len(evidence)):
        own, kept, values = first + row, mask[first + row], evidence[row]
        widen(embeddings.address, embeddings.kind, own * channels, channels, signal)
        for channel in range(channels):
            signal[channel] -= centre[channel]
        if len(ascending):
            _keep_best(values, ascending[row], counts[own] or _elbow(ascending[row]), kept)
        else:
            ceiling = np.float32(NOISE_CEILING * np.sqrt(wide_dot(signal, signal) / channels))
            for channel in range(channels):
                kept[channel] = abs(signal[channel]) > min(values[channel], ceiling)
        count = 0
        for channel in range(channels):
            signal[channel] = signal[channel] if kept[channel] else np.float32(0)
            count += kept[channel]
        counts[own] = count
        narrow(signal, channels, weights.address, weights.kind, own * channels)


@helper
def _elbow(ascending: np.ndarray) -> int:
    """The 1-based position at which the descending curve lies farthest below its chord."""
    last = len(ascending) - 1
    fall, widest, elbow = ascending[last] - ascending[0], np.float32(0), 0
    for place in range(1, last):
        gap = (ascending[last] - ascending[last - place]) * np.float32(last) - fall * np.float32(
            place
        )
        if gap > widest:
            widest, elbow = gap, place
    return elbow + 1 if fall else last + 1


@helper
def _keep_best(merit: np.ndarray, ascending: np.ndarray, count: int, kept: np.ndarray) -> None:
    threshold, extra = ascending[len(ascending) - count], -count
    for channel in range(len(merit)):
        kept[channel] = merit[channel] >= threshold
        extra += kept[channel]
    # Of the channels that tie at the threshold, the lowest are kept.
    for channel in range(len(merit) - 1, -1, -1):
        if extra <= 0:
            break
        if merit[channel] == threshold:
            kept[channel], extra = False, extra - 1
