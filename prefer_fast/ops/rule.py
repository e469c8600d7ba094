"""How channels are chosen, and what choosing them gives."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

from torch import Tensor

from prefer_fast.choices import Elbow, Method, Score, check_choice
from prefer_fast.errors import PreferError


class Summary(NamedTuple):
    """All that selection needs to know of each class. No row depends on another."""

    embeddings: Tensor  # float32 [C, F]: the class embedding, or the ensemble
    evidence: Tensor | None  # float32 [C, F]: scores (paper) or standard errors (stable)


class Selection(NamedTuple):
    mask: Tensor  # bool [C, F]
    weights: Tensor  # [C, F], zero where the mask is false
    counts: Tensor  # int64 [C]: channels kept
    centre: Tensor | None  # float32 [F]: what `stable` took from every class


@dataclass(frozen=True)
class Rule:
    """A method and its options. `keep` is a count of channels (int) or a share of them (float)."""

    method: Method = "stable"
    keep: int | float | None = None
    elbow: Elbow = "chord"
    score: Score = "combined"

    def __post_init__(self) -> None:
        check_choice("method", self.method, Method)
        check_choice("elbow", self.elbow, Elbow)
        check_choice("score", self.score, Score)
        if self.method != "paper" and (self.elbow, self.score) != ("chord", "combined"):
            option = "elbow" if self.elbow != "chord" else "score"
            raise PreferError(f"{option} applies to the paper method only, not to {self.method}")
        if self.keep is None:
            return
        if not self.selects:
            raise PreferError(f"keep does not apply to {self.method}, which keeps every channel")
        if self.elbow != "chord":
            raise PreferError("keep replaces the elbow, so give only one of them")
        object.__setattr__(self, "keep", _checked_keep(self.keep))

    @property
    def selects(self) -> bool:
        return self.method in ("stable", "paper")

    def check_stable(self, option: str) -> None:
        """Refuse an option that any other method would ignore."""
        if self.method != "stable":
            raise PreferError(f"{option} applies to the stable method only, not to {self.method}")

    def budget(self, channels: int) -> int | None:
        """How many channels each class keeps, or None where the method decides."""
        if isinstance(self.keep, float):
            return max(1, round(self.keep * channels))
        if self.keep is not None and self.keep > channels:
            raise PreferError(f"keep is {self.keep}, but there are only {channels} channels")
        return self.keep


def _checked_keep(keep: object) -> int | float:
    if isinstance(keep, Integral):
        if not isinstance(keep, bool) and int(keep) >= 1:
            return int(keep)
    elif isinstance(keep, Real) and 0 < float(keep) <= 1:
        return float(keep)
    raise PreferError(f"keep must be a count from 1 or a fraction in (0, 1]; got {keep!r}")
