"""The interface that every back end offers, and which of them serves a device."""

import logging
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from prefer_fast.choices import Backend, Score, check_choice
from prefer_fast.errors import PreferError, first_line
from prefer_kernels.weights import ScreenCache, Weights

log = logging.getLogger("prefer_fast")

Resolved: TypeAlias = Literal["triton", "numba", "torch"]
NotFinite: TypeAlias = Tensor  # a scalar that is not zero where an input held NaN or infinity
Selected: TypeAlias = tuple[Tensor, Tensor, Tensor]  # the mask, the weights and the counts

_MODULES = {
    "triton": "prefer_kernels.gpu",
    "numba": "prefer_kernels.cpu",
    "torch": "prefer_fast.ops.reference",
}


class Kernels(Protocol):
    """The arguments are checked already. Every tensor is contiguous, except `domains` [C, D, F].

    Images [B, F] have B >= 1, and are rounded to `Weights.image_dtype`. `text` is [C, F].
    """

    MAX_K: int

    def masked_logits(self, images: Tensor, weights: Weights, dtype: torch.dtype, /) -> Tensor:
        """Unscaled [B, C]."""

    def masked_topk(
        self,
        images: Tensor,
        weights: Weights,
        k: int,
        scale: float,
        centre: Tensor | None,
        bias: float | None,
        cache: ScreenCache | None,
        /,
    ) -> Sequence[Tensor]:
        """The fields of a `TopK`, for k up to C and `MAX_K`.

        A float32 `centre` [F] is added to every class, and the images then get unit length.
        A `bias` is added to every scaled logit, and probabilities are then sigmoids.
        """

    def group_logits(
        self,
        images: Tensor,
        weights: Weights,
        slots: Tensor,
        bounds: list[Tensor],
        scale: float,
        centre: Tensor | None,
        bias: float,
        /,
    ) -> tuple[Tensor, Tensor]:
        """The log-sum-exp and the peak of each of a `Groups`' scaled logits: two float32 [B, G]."""

    def rank_groups(
        self, sums: Tensor, peaks: Tensor, k: int, sigmoid: bool, /
    ) -> Sequence[Tensor]:
        """The fields of a `GroupTopK`, for k up to G and `MAX_K`."""

    def scores(self, text: Tensor, domains: Tensor, score: Score, /) -> tuple[Tensor, NotFinite]:
        """The paper's scores, float32 [C, F]."""

    def select_by_scores(
        self, text: Tensor, domains: Tensor, score: Score, budget: int | None, /
    ) -> tuple[Selected, NotFinite]:
        """The whole of `paper`."""

    def ensemble(
        self, text: Tensor, domains: Tensor, with_errors: bool, /
    ) -> tuple[tuple[Tensor, Tensor | None, Tensor], NotFinite]:
        """Ensembles and their standard errors, float32 [C, F], and the mean ensemble [F]."""

    def select_by_errors(
        self, text: Tensor, domains: Tensor, /
    ) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], NotFinite]:
        """The whole of `stable` without a budget: a `Selected`, and the centre."""

    def select(
        self,
        embeddings: Tensor,
        evidence: Tensor,
        centre: Tensor | None,
        budget: Tensor | int | None,
        dtype: torch.dtype,
        /,
    ) -> Selected:
        """From a `Summary`: by `stable` given a centre, and otherwise by `paper`."""


def resolve_backend(backend: str, device: torch.device | str) -> Resolved:
    """`auto` is Triton or Numba on the devices that they support, and PyTorch everywhere else."""
    check_choice("backend", backend, Backend)
    return _resolved(backend, torch.device(device))


def kernels_for(backend: str, device: torch.device) -> Kernels:
    if type(backend) is not str:  # it may not be hashable
        check_choice("backend", backend, Backend)
    return _kernels(backend, device)


@cache
def _kernels(backend: str, device: torch.device) -> Any:
    """Imported on first use, because each back end must work without the others' libraries."""
    return import_module(_MODULES[resolve_backend(backend, device)])


@cache
def _resolved(backend: Backend, device: torch.device) -> Resolved:
    if backend != "auto":
        if obstacle := _obstacle(backend, device):
            raise PreferError(f"the {backend} back end cannot run: {obstacle}")
        return backend
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if device.type != "cuda" and not (device.type == "cpu" and is_x86):
        return "torch"
    fused: Resolved = "triton" if device.type == "cuda" else "numba"
    if obstacle := _obstacle(fused, device):
        log.warning(
            "using the slower torch back end, as the %s one cannot run: %s", fused, obstacle
        )
        return "torch"
    return fused


def _obstacle(backend: Resolved, device: torch.device) -> str | None:
    if backend == "torch":
        return None
    try:
        kernels = import_module(_MODULES[backend])
    except ImportError as error:
        return f"{backend.title()} is not installed ({first_line(error)})"
    return kernels.obstacle(device)
