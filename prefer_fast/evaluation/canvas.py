"""A grid of plots that ends up in an image file."""

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from prefer_fast.errors import PreferError
from prefer_fast.output import terminal_text
from prefer_fast.output.overwriting import PLOT_MARK
from prefer_fast.runtime.files import atomic_path, check_writable

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label such as "$5 to $10" is not a formula
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise PreferError(f"{path} must end in one of {', '.join(_SUFFIXES)}")
    check_writable(path)


def caption(text: str, width: int = 36) -> str:
    """The user's text, made safe and wrapped to fit above a plot."""
    return textwrap.fill(terminal_text(text), width, max_lines=3, placeholder="…")


@contextmanager
def canvas(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of this many inches, saved when the block ends. It leaves pyplot alone."""
    check_plot_path(path)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        kind = path.suffix[1:].lower()
        mark: Any = {"pil_kwargs": {"comment": PLOT_MARK}} if kind in ("jpg", "jpeg") else {}
        with atomic_path(path) as draft:
            figure.savefig(draft, dpi=100, format=kind, **mark)
