"""Refit each class's kept weights, so that they stand in for the dropped ones.

Image channels move together. A `spread` [R, F] says how: its rows' outer products add up to the
images' second moments H, up to a factor. Each class gets the sparse v nearest to its weights w in
(w - v) H (w - v), the mean square error of its logit. The solver is ADMM, which Boža (2024) uses to
prune layers.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from prefer_fast.errors import PreferError
from prefer_fast.ops.accumulation import exact_products
from prefer_fast.ops.inputs import Array, all_finite, as_floats, check_device

# From weights [C, F], a bool mask and a new tensor of the weights that it keeps.
Pruner = Callable[[Tensor], tuple[Tensor, Tensor]]

_RIDGE = 0.1  # of H's mean diagonal
# A low penalty lets the mask move, and a high one settles it.
_PENALTIES = (0.125, 0.25, 0.5, 1.0)
_STEPS_A_PENALTY = 8
# What the classes' covariance and the model's projection weigh beside the images' covariance.
_CLASSES_SHARE = _PROJECTION_SHARE = 0.25


class Refit:
    """The matrices that refitting needs, made once for all chunks of classes.

    `spread` [R, F] is the image tower's last projection, or the result of `image_spread`.
    """

    def __init__(self, spread: Array, device: torch.device | str | None = None) -> None:
        rows = _checked_rows("spread", spread, "RF")
        # On the CPU, so that every rank and back end starts from the same numbers.
        moments = _unit_trace(_gram(rows.cpu())) * rows.shape[1]
        moments.diagonal().add_(_RIDGE)
        norms = moments.diagonal().sqrt()
        self._norms = norms.to(device or rows.device)
        self._correlations = moments / norms[:, None] / norms

    def _pull(self, penalty: float) -> Tensor:
        """[F, F]: how far a step moves from the dense weights towards the sparse ones."""
        system = self._correlations / penalty
        system.diagonal().add_(1)
        return torch.cholesky_inverse(torch.linalg.cholesky(system)).to(self._norms.device)

    @cached_property
    def _settling(self) -> Tensor:
        return self._pull(_PENALTIES[-1])

    @cached_property
    def _searching(self) -> list[Tensor]:
        return [*map(self._pull, _PENALTIES[:-1]), self._settling]

    def check_fits(self, weights: Tensor) -> None:
        if weights.shape[1] != len(self._norms):
            raise PreferError(
                f"the refit has {len(self._norms)} channels but the classes have {weights.shape[1]}"
            )
        check_device("the refit", self._norms, "the embeddings", weights.device)

    def solve(self, weights: Tensor, prune: Pruner, thorough: bool) -> tuple[Tensor, Tensor]:
        """A mask and its refitted weights, from float32 weights [C, F].

        `prune` chooses the channels at each step. Dropping only a few needs no `thorough` search.
        """
        pulls = self._searching if thorough else [self._settling]
        dense = weights.contiguous() * self._norms
        # `shifted` is the dense weights plus the scaled dual variable.
        (mask, sparse), shifted, free = prune(dense), dense.clone(), torch.empty_like(dense)
        with exact_products(dense.device):
            for pull in pulls:
                for _ in range(_STEPS_A_PENALTY):
                    torch.addmm(shifted, sparse.sub_(shifted), pull, out=free)
                    mask, sparse = prune(free)
                    torch.add(dense, free.sub_(sparse), out=shifted)
                torch.add(dense, free, alpha=0.5, out=shifted)  # the next penalty is double
        return mask, sparse.div_(self._norms).add_(0)  # adding zero turns -0 into 0


def image_spread(
    images: Array, class_covariance: Tensor | None = None, projection: Array | None = None
) -> Tensor:
    """A spread, float32 [ceil(F / 2), F] on the CPU, from image embeddings [N, F] of any length.

    A few images miss many directions. The centred classes' covariance [F, F] and the image tower's
    last projection [width, F] fill those in.
    """
    units = torch.nn.functional.normalize(_checked_rows("calibration", images, "NF"))
    mean = units.mean(0)
    moments = _unit_trace(_gram(units.sub_(mean))).addr_(mean, mean).cpu()
    if class_covariance is not None:
        moments += _CLASSES_SHARE * _unit_trace(class_covariance.cpu())
    if projection is not None:
        gram = _gram(_checked_rows("projection", projection, "WF"))
        moments += _PROJECTION_SHARE * _unit_trace(gram).cpu()
    # The weaker half of the directions is no more than the ridge puts back.
    variances, directions = torch.linalg.eigh(moments)
    return (directions * variances.clamp_min(0).sqrt()).T[len(moments) // 2 :].contiguous()


def class_covariance(embeddings: Tensor, centre: Tensor) -> Tensor:
    """[F, F] from [C, F], not divided by C, so that those of chunks of classes add up."""
    return _gram(embeddings - centre)


def _checked_rows(name: str, value: Array, axes: str) -> Tensor:
    rows = as_floats(name, value, axes).float()
    if not (rows.any() and all_finite(rows)):
        raise PreferError(f"{name} must be finite, and not all zero")
    return rows


def _gram(rows: Tensor) -> Tensor:
    with exact_products(rows.device):  # `out` keeps autocast away
        return torch.mm(rows.T, rows, out=rows.new_empty(rows.shape[1], rows.shape[1]))


def _unit_trace(matrix: Tensor) -> Tensor:
    return matrix / matrix.trace().clamp_min(1e-12)
