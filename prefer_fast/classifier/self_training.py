"""Learn from unlabelled pictures, by guessing their classes in rounds. See docs/method.md.

Each picture has beliefs about its few likeliest classes alone, so [N, C] is never held.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from prefer_fast import ops
from prefer_fast.choices import Backend
from prefer_fast.classifier.discriminants import SCALE, Sample
from prefer_fast.ops.chunks import row_chunks

_CANDIDATES = 8
_CANDIDATE_DEBIASING = 0.3
_NEIGHBOURS = 5
_NEIGHBOURHOOD = 8192  # neighbours are sought among this many at most, so that time stays linear
_ROUNDS = 8

_SHARPNESS = 1.5  # beliefs are firmer than the model's own probabilities
_VOTES = 4.0  # the logits that unanimous neighbours add
_DEBIASING = 0.5
_LEANING = 1.0  # the most logits by which a domain is first taken to favour a class
_STRENGTH = 0.4  # what the pictures weigh beside the text
_RIDGE = 1.5
_PSEUDO_COUNT = 25
# Below this share of a typical class's size, a class is probably absent. Above it, too greedy.
_RARE_SHARE = 0.4
_RARE_PENALTY, _GREEDY_PENALTY = 2.0, 0.4
_MOST_PENALTY = 1.0  # in the result, so that a class with no picture can still win


class _Candidates:
    """The classes that each of N pictures may belong to: K of them, out of A in all."""

    def __init__(self, positions: Tensor) -> None:
        self.classes, self.slots = positions.unique(return_inverse=True)  # [A], and [N, K] into it
        by_class, self._order = self.slots.flatten().sort(stable=True)
        self._starts = torch.searchsorted(by_class, torch.arange(len(self.classes)).to(by_class))

    def sums(self, beliefs: Tensor, rows: Tensor) -> Tensor:
        """Each class's sum [A, F] of `rows` [N, F], weighted by `beliefs` [N, K]."""
        pictures, shares = self._order // beliefs.shape[1], beliefs.flatten()[self._order]
        return embedding_bag(pictures, rows, self._starts, mode="sum", per_sample_weights=shares)

    def counts(self, beliefs: Tensor) -> Tensor:
        return self.sums(beliefs, beliefs.new_ones(len(beliefs), 1))[:, 0]

    def products(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """[N, K] from `rows` [N, F] and the classes' `vectors` [A, F]."""
        products = rows.new_empty(self.slots.shape)
        for part in row_chunks(len(rows), self.slots.shape[1] * rows.shape[1], rows.device):
            picked = torch.nn.functional.embedding(self.slots[part], vectors)
            products[part] = torch.linalg.vecdot(picked, rows[part, None])
        return products


class _Neighbours:
    def __init__(self, images: Tensor, slots: Tensor, backend: Backend) -> None:
        count, width = slots.shape
        nearest = slots.new_empty(count, _NEIGHBOURS)
        groups = math.ceil(count / _NEIGHBOURHOOD)
        for first in range(groups):
            group = images[first::groups].contiguous()
            top = ops.masked_topk(group, group, k=_NEIGHBOURS + 1, backend=backend)
            nearest[first::groups] = first + groups * top.indices[:, 1:]
        # Where each neighbour holds its belief in each of a picture's candidates, [N, n, K].
        shared, place = (slots[:, None, :, None] == slots[nearest][:, :, None, :]).max(3)
        self._places = torch.where(shared, nearest[:, :, None] * width + place, count * width)

    def votes(self, beliefs: Tensor) -> Tensor:
        """The neighbours' mean belief in each picture's candidates, [N, K]."""
        return pad(beliefs.flatten(), (0, 1))[self._places].mean(1)


def learn(weights: Tensor, images: Tensor, labels: Tensor, backend: Backend) -> Tensor:
    """Centred weights [C, F] after seeing unit images [N, F]. `labels` [N] is -1 where unknown."""
    sample = Sample(images, _RIDGE)
    positions, ruled_out = _shortlist(weights, images, labels, backend)
    candidates = _Candidates(positions)
    classes, slots = candidates.classes, candidates.slots
    neighbours = _Neighbours(images, slots, backend)
    text = SCALE * candidates.products(images, weights[classes]) + ruled_out

    # The first guess leaves out what the pictures have in common, as far as a domain explains it.
    shared = SCALE * (weights @ sample.mean)[positions]
    logits = text - (shared - shared.mean(1, keepdim=True)).clamp(-_LEANING, _LEANING)
    beliefs = (_SHARPNESS * logits).softmax(1)
    # How far neighbours share a class. Where they do not, there are no clusters to learn from.
    trust = ((beliefs * neighbours.votes(beliefs)).sum() / beliefs.square().sum()).clamp(max=1)

    def believe(logits: Tensor) -> Tensor:
        votes = neighbours.votes((_SHARPNESS * logits).softmax(1))
        return (_SHARPNESS * logits + trust * _VOTES * votes).softmax(1)

    beliefs = believe(logits)
    for _ in range(_ROUNDS):
        sums, counts = candidates.sums(beliefs, sample.centred), candidates.counts(beliefs)
        directions, lifts = sample.discriminants(sums, counts, _PSEUDO_COUNT)
        directions *= trust * _STRENGTH
        biases = -trust.sqrt() * _DEBIASING * sample.leanings(weights, classes, sums, counts)
        biases[classes] += trust * _STRENGTH * lifts
        logits = text + candidates.products(sample.centred, directions) + biases[positions]
        beliefs = believe(logits + _size_prior(beliefs, counts)[slots])
    biases[classes] += _matching_biases(logits, beliefs, candidates)
    return sample.folded(weights, biases, classes, directions)


def _shortlist(
    weights: Tensor, images: Tensor, labels: Tensor, backend: Backend
) -> tuple[Tensor, Tensor]:
    """Each picture's candidates [N, K], and minus infinity for those that its label rules out."""
    queries = images - _CANDIDATE_DEBIASING * images.mean(0)
    positions = ops.masked_topk(queries, weights, k=_CANDIDATES, backend=backend).indices
    known = labels >= 0
    missed = known & (positions != labels[:, None]).all(1)
    positions[:, -1] = torch.where(missed, labels, positions[:, -1])
    return positions, torch.where(known[:, None] & (positions != labels[:, None]), -torch.inf, 0)


def _size_prior(beliefs: Tensor, counts: Tensor) -> Tensor:
    """Logits [A] that hold down the classes that are far rarer, or commoner, than most."""
    # The number of other pictures in a picture's class, on average.
    typical = (counts.square().sum() - beliefs.square().sum()) / len(beliefs)
    sizes = ((counts + 1) / (_RARE_SHARE * typical + 1)).log()
    return (_RARE_PENALTY * sizes.clamp(max=0) - _GREEDY_PENALTY * sizes.clamp(min=0)) / _SHARPNESS


def _matching_biases(logits: Tensor, beliefs: Tensor, candidates: _Candidates) -> Tensor:
    """Biases [A] with which `logits` give each class about as many pictures as `beliefs` do.

    Unlike the prior, they spare an absent class that takes no other's pictures.
    """
    wanted = candidates.counts(beliefs)
    biases = torch.zeros_like(wanted)
    for _ in range(_ROUNDS):
        found = candidates.counts((_SHARPNESS * (logits + biases[candidates.slots])).softmax(1))
        biases += ((wanted + 1) / (found + 1)).log() / _SHARPNESS
    return biases.clamp(min=-_MOST_PENALTY)
