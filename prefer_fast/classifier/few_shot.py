"""Learn from labelled examples. docs/method.md gives the formula."""

from collections.abc import Iterator

import torch
from torch import Tensor

from prefer_fast import ops
from prefer_fast.choices import Backend
from prefer_fast.classifier.discriminants import Sample

_RIDGE = 1.0
_PSEUDO_COUNT = 7
_DEBIASING = 0.5
# What the examples weigh beside the text. The first holds unless another is clearly better.
STRENGTHS = (1.0, 2.0, 4.0, 8.0)
_FOLDS = 5


def learn(weights: Tensor, images: Tensor, labels: Tensor, strength: float) -> Tensor:
    """Centred weights [C, F] after seeing unit images [N, F] of the classes `labels` [N]."""
    sample = Sample(images, _RIDGE)
    classes, own, counts = labels.unique(return_inverse=True, return_counts=True)
    sums = images.new_zeros(len(classes), images.shape[1]).index_add_(0, own, sample.centred)
    directions, lifts = sample.discriminants(sums, counts, _PSEUDO_COUNT)
    # A class's discriminant favours its own pictures by about minus its bias. Classes without
    # examples have none, so that is taken back as far as the examples cover the vocabulary.
    lifts += lifts[own].mean() * len(classes) / len(weights)
    biases = -_DEBIASING * sample.leanings(weights, classes, sums, counts)
    biases[classes] += strength * lifts
    return sample.folded(weights, biases, classes, strength * directions)


def folds(labels: Tensor) -> Iterator[Tensor]:
    """Bool masks [N] of examples to hold out. A class's only example is never among them."""
    _, own, counts = labels.unique(return_inverse=True, return_counts=True)
    # Dealt out in turn, class by class, so that every fold leaves each class some examples.
    fold = labels.argsort(stable=True).argsort() % _FOLDS
    held_out = ((fold == number) & (counts[own] > 1) for number in range(_FOLDS))
    return (mask for mask in held_out if mask.any())


def choose_strength(weights: Tensor, images: Tensor, labels: Tensor, backend: Backend) -> float:
    """By cross-validation. `weights` must be of those classes alone that have examples.

    Among all classes, it would only pay to crowd out those that have none.
    """
    hits = []
    for held in folds(labels):
        plain, learned = (learn(weights, images[~held], labels[~held], end) for end in (0, 1))
        tried = (plain.lerp(learned, strength) for strength in STRENGTHS)
        best = [ops.masked_topk(images[held], w, k=1, backend=backend).indices for w in tried]
        hits.append(torch.cat(best, 1) == labels[held, None])
    if not hits:
        return STRENGTHS[0]
    right = torch.cat(hits).float()
    changes = right - right[:, :1]
    # The net gain over the first strength, less its standard error.
    return STRENGTHS[int((changes.sum(0) - changes.norm(dim=0)).argmax())]
