"""The figures, drawn from the findings' records."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from prefer_fast.evaluation.analyses import SIMILARITY_BINS
from prefer_fast.evaluation.canvas import BLUE, GREEN, GREY, ORANGE, canvas, caption
from prefer_fast.evaluation.findings import Findings, Record, group_by

_METHOD_COLOURS = {"zero-shot": GREY, "ensemble": GREEN, "stable": BLUE, "paper": ORANGE}
_BASELINES = ("zero-shot", "ensemble")
_WEIGHT_COLOURS = {"float16": BLUE, "int8": ORANGE}
_PAIR_COLOURS = {"matched": BLUE, "unmatched": ORANGE, "inter-class": GREY}

# A curve this many points below zero-shot would flatten all the others.
_OFF_THE_SCALE = 15

Panel = tuple[str, list[Record]]


def plot_path(folder: Path, analysis: str) -> Path:
    return folder / f"{analysis}.png"


def save_plots(findings: Findings, folder: Path) -> list[Path]:
    """Write `ANALYSIS.png` for each analysis that has a figure."""
    paths = []
    for analysis, records in group_by(findings.results, "analysis").items():
        if analysis in PLOTS:
            paths.append(plot_path(folder, analysis))
            PLOTS[analysis](records, paths[-1])
    return paths


@contextmanager
def _grid(
    path: Path, rows: list[list[Panel]], x_title: str, y_title: str
) -> Iterator[list[tuple[Axes, list[Record]]]]:
    """Titled axes, each with its records, under one legend."""
    columns = max(map(len, rows))
    with canvas(path, max(3 * columns, 6), 2.6 * len(rows) + 0.7) as figure:
        panels = []
        for row, cells in enumerate(rows):
            for column, (title, records) in enumerate(cells):
                axes = figure.add_subplot(len(rows), columns, row * columns + column + 1)
                axes.set_title(title)
                panels.append((axes, records))
        yield panels
        entries = {
            label: handle
            for axes, _ in panels
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(
            entries.values(), entries, loc="outside upper center", ncols=6 if columns > 3 else 3
        )
        figure.supxlabel(x_title)
        figure.supylabel(y_title)


def _models_by_data(records: list[Record]) -> list[list[Panel]]:
    return [
        [
            (f"{caption(data)}\n{caption(model)}", cells)
            for data, cells in group_by(of_model, "data").items()
        ]
        for model, of_model in group_by(records, "model").items()
    ]


def _level(axes: Axes, record: Record) -> None:
    method = record["method"]
    axes.axhline(record["top1"], color=_METHOD_COLOURS[method], ls="--", lw=1, label=method)


def plot_figure3(records: list[Record], path: Path) -> None:
    titles = "domain prompts for each class", "top-1 (%), ± standard error"
    with _grid(path, _models_by_data(records), *titles) as panels:
        for axes, (zero_shot, *drawn) in panels:
            _level(axes, zero_shot)
            hidden = []
            for method, points in group_by(drawn, "method").items():
                counts, top1, errors = (
                    [point[key] for point in points]
                    for key in ("prompts", "top1", "standard_error")
                )
                if max(top1) < zero_shot["top1"] - _OFF_THE_SCALE:
                    hidden.append(f"{method}: {min(top1):.1f} to {max(top1):.1f}, off the scale")
                    continue
                colour = _METHOD_COLOURS[method]
                axes.errorbar(counts, top1, errors, color=colour, marker=".", lw=1, label=method)
            if hidden:
                axes.set_xlabel("\n".join(hidden), color=ORANGE, size=8)


def _stage(method: str) -> str:
    return f"before selection: {method}" if method in _BASELINES else f"after: {method}"


def plot_figure4(records: list[Record], path: Path) -> None:
    rows = [
        [
            (f"{title}\n{_stage(method)}", cells)
            for method, cells in group_by(of_data, "method").items()
        ]
        for row in _models_by_data(records)
        for title, of_data in row
    ]
    with _grid(path, rows, "cosine similarity in the channels kept", "density") as panels:
        for axes, cells in panels:
            for cell in cells:
                counts = np.array(cell["histogram"])
                filled = np.flatnonzero(counts)
                first, end = filled[0], filled[-1] + 1
                edges = SIMILARITY_BINS[first : end + 1]
                density = counts[first:end] / (counts.sum() * np.diff(edges))
                pairs = cell["pairs"]
                label = f"{pairs} image–{'image' if pairs == 'inter-class' else 'text'}"
                axes.stairs(
                    density, edges, fill=True, alpha=0.6, fc=_PAIR_COLOURS[pairs], label=label
                )
            axes.set_xlim(min(0, axes.get_xlim()[0]), 1)


def plot_channels(records: list[Record], path: Path) -> None:
    with _grid(path, _models_by_data(records), "channels kept (%)", "top-1 (%)") as panels:
        for axes, cells in panels:
            for method, (automatic, *budgets) in group_by(cells, "method").items():
                if not budgets:
                    _level(axes, automatic)
                    continue
                colour = _METHOD_COLOURS[method]
                kept, top1 = ([point[key] for point in budgets] for key in ("kept", "top1"))
                axes.plot(kept, top1, ".-", color=colour, lw=1, label=f"{method} with a budget")
                point = automatic["kept"], automatic["top1"]
                axes.plot(*point, "*", color=colour, ms=10, label=f"{method} by its own rule")


def plot_masks(records: list[Record], path: Path) -> None:
    titles = "bytes a class in the file", "top-1 (%)"
    with _grid(path, _models_by_data(records), *titles) as panels:
        for axes, (zero_shot, *cells) in panels:
            _level(axes, zero_shot)
            for weights, of_type in group_by(cells, "weights").items():
                colour, curves = _WEIGHT_COLOURS[weights], group_by(of_type, "calibration")
                unmasked, *masked = curves[None]
                for points, style, label in (
                    ([unmasked], "*", f"{weights}, no mask"),
                    (masked, ".:", f"{weights}, masks"),
                    (curves.get("held out", []), ".-", f"{weights}, calibrated masks"),
                ):
                    sizes, top1 = ([one[key] for one in points] for key in ("file_bytes", "top1"))
                    axes.plot(sizes, top1, style, color=colour, lw=1, ms=7, label=label)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")


PLOTS: dict[str, Callable[[list[Record], Path], None]] = {
    "figure3": plot_figure3,
    "figure4": plot_figure4,
    "channels": plot_channels,
    "masks": plot_masks,
}
