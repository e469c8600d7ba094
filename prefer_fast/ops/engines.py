"""What the kernels and the PyTorch back end both offer. The kernels' launchers give the shapes."""

from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from prefer_fast.choices import Score
from prefer_fast.ops.torch_scoring import Weights

NotFinite: TypeAlias = Tensor  # a bool scalar: whether an input held NaN or infinity
Selected: TypeAlias = tuple[Tensor, Tensor, Tensor]  # the mask, the weights and the counts
SumsAndPeaks: TypeAlias = tuple[Tensor, Tensor]


class SelectionEngine(Protocol):
    def scores(
        self, text: Tensor, domains: Tensor, score: Score, /
    ) -> tuple[Tensor, NotFinite]: ...

    def select_by_scores(
        self, text: Tensor, domains: Tensor, score: Score, budget: int | None, /
    ) -> tuple[Selected, NotFinite]: ...

    def ensemble(
        self, text: Tensor, domains: Tensor, with_errors: bool, /
    ) -> tuple[tuple[Tensor, Tensor | None, Tensor], NotFinite]: ...

    def select_by_errors(
        self, text: Tensor, domains: Tensor, /
    ) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], NotFinite]: ...

    def select(
        self,
        embeddings: Tensor,
        evidence: Tensor,
        centre: Tensor | None,
        budget: Tensor | int | None,
        dtype: torch.dtype,
        /,
    ) -> Selected: ...


class GroupEngine(Protocol):
    def cell_logits(
        self,
        images: Tensor,
        weights: Weights,
        slots: Tensor,
        scale: float,
        centre: Tensor | None,
        bias: float,
        /,
    ) -> SumsAndPeaks: ...

    def join_cells(
        self, sums: Tensor, peaks: Tensor, bounds: Tensor, fan: int, /
    ) -> SumsAndPeaks: ...

    def rank_groups(
        self, sums: Tensor, peaks: Tensor, k: int, sigmoid: bool, /
    ) -> list[Tensor]: ...


class Kernels(SelectionEngine, GroupEngine, Protocol):
    """`prefer_kernels.gpu`. PyTorch's scoring takes other arguments."""

    INTERPRETED: bool
    MAX_K: int

    def missing_tool(self) -> str | None: ...

    def masked_logits(self, images: Tensor, weights: Weights, dtype: torch.dtype, /) -> Tensor: ...

    def masked_topk(
        self,
        images: Tensor,
        weights: Weights,
        k: int,
        scale: float,
        centre: Tensor | None,
        bias: float | None,
        /,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
