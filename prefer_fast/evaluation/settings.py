"""What an evaluation is asked to do."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from prefer_fast import choices
from prefer_fast.choices import check_choice
from prefer_fast.errors import PreferError
from prefer_fast.runtime.files import PathLike

Analysis = Literal[
    "methods", "table2", "table3", "figure3", "figure4", "channels", "masks", "adapt"
]
ReportFormat = Literal["table", "json", "csv"]
Split = Literal["all", "train", "val", "test"]

METHODS: tuple[choices.Method, ...] = ("zero-shot", "ensemble", "stable", "paper")


def default_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "prefer-fast", "images")


@dataclass(frozen=True)
class Settings:
    """The options of `prefer-fast evaluate`. A `model` of None is the one that the data names."""

    analyses: Sequence[Analysis] = ("methods",)
    methods: Sequence[choices.Method] = METHODS
    keeps: Sequence[int | float] = ()
    weights: Sequence[choices.WeightType] = ("float16",)
    model: str | None = None
    templates: Sequence[str] | PathLike | None = None
    prompts: PathLike | None = None
    draws: int = 10
    seed: int = 0
    cache: Path | None = field(default_factory=default_cache)
    device: str | None = None
    precision: choices.Precision = "auto"
    backend: choices.Backend = "auto"
    progress: bool = True

    def __post_init__(self) -> None:
        for name, chosen, kind in (
            ("analysis", self.analyses, Analysis),
            ("method", self.methods, choices.Method),
            ("weights", self.weights, choices.WeightType),
        ):
            for value in chosen or [None]:
                check_choice(name, value, kind)
        if self.draws < 2:
            raise PreferError(f"a standard error needs at least 2 draws; got {self.draws}")


def parse_analyses(names: Sequence[str]) -> list[Analysis]:
    """The named analyses in their usual order; `all` is every one."""
    for name in set(names) - {"all"}:
        check_choice("analysis, unless it is all,", name, Analysis)
    return [name for name in get_args(Analysis) if name in names or "all" in names]
