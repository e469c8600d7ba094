"""What pictures say about classes: Gaussians that share one covariance, as a change of weights.

Logits here are `SCALE` times a cosine, whatever the model's own scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SCALE = 100.0

_LEAST_VARIANCE = 1e-6
_SHRINKAGE = 0.25  # as a share of the sample


class Discriminants(NamedTuple):
    """Class a's logit is `centred_image @ directions[a] + biases[a]`."""

    directions: Tensor  # [A, F]
    biases: Tensor  # [A]


class Sample:
    """Unit image embeddings [N, F], with their moments.

    `ridge` is what the covariance's diagonal gains, as a share of its mean.
    """

    def __init__(self, images: Tensor, ridge: float) -> None:
        self.size, self.mean = len(images), images.mean(0)
        self.centred = images - self.mean
        self.covariance = self.centred.T @ self.centred / self.size
        diagonal = self.covariance.diagonal()
        diagonal += ridge * diagonal.mean().clamp_min(_LEAST_VARIANCE)

    def constant(self) -> Tensor:
        """The vector [F] whose product with these images is nearest to 1. It carries biases."""
        direction = _solve(self.covariance, self.mean[None])[0]
        return direction / (1 + self.mean @ direction)

    def discriminants(self, sums: Tensor, counts: Tensor, pseudo_count: float) -> Discriminants:
        """From each class's sum of centred images [A, F], and their number [A].

        Each class also has `pseudo_count` images at the overall mean, so a rare one says little.
        """
        means = sums / (counts + pseudo_count)[:, None]
        directions = _solve(self.covariance - sums.T @ means / self.size, means)
        return Discriminants(directions, -0.5 * torch.linalg.vecdot(directions, means))

    def leanings(self, weights: Tensor, classes: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
        """Each class's mean logit [C] on the images of other classes: how the domain favours it.

        `sums` and `counts` are those of `classes` [A]. The other classes have no images.
        """
        means = weights @ self.mean
        # Shrunk towards zero: where one class fills the sample, the others are mostly its own too.
        totals, others = self.size * means, torch.full_like(means, self.size * (1 + _SHRINKAGE))
        totals[classes] -= torch.linalg.vecdot(weights[classes], sums) + counts * means[classes]
        others[classes] -= counts
        return SCALE * totals / others

    def folded(
        self, weights: Tensor, biases: Tensor, classes: Tensor, directions: Tensor
    ) -> Tensor:
        """New weights [C, F] that also add `biases` [C], and for `classes` their `directions`."""
        biases = biases.index_add(0, classes, directions @ self.mean, alpha=-1)
        changed = torch.addr(weights, biases, self.constant(), alpha=1 / SCALE)
        return changed.index_add_(0, classes, directions, alpha=1 / SCALE)


def _solve(covariance: Tensor, rows: Tensor) -> Tensor:
    """`rows` [A, F] times the inverse of `covariance`."""
    return torch.cholesky_solve(rows.T, torch.linalg.cholesky(covariance)).T.contiguous()
