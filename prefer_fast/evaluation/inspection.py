"""What is inside a classifier file."""

from pathlib import Path

import torch
from torch import Tensor

from prefer_fast.classifier.state import Contents
from prefer_fast.evaluation.findings import Record
from prefer_fast.labels import quote_some
from prefer_fast.output import terminal_text

_STRONGEST = 5


def describe(contents: Contents, path: Path, positions: list[int]) -> Record:
    """The facts of a classifier, with those of the classes at `positions`."""
    weights, counts, rule = contents.weights, contents.counts.long(), contents.rule
    return {
        "model": contents.model.name,
        "method": rule.method,
        "keep": rule.keep,
        "elbow": rule.elbow if rule.method == "paper" and rule.keep is None else None,
        "score": rule.score if rule.method == "paper" else None,
        "templates": contents.templates,
        "calibrated": contents.spread is not None,
        "adapted": contents.offset is not None,
        "classes": weights.shape[0],
        "levels": 1 + max(map(len, contents.vocabulary.parents or [()])),
        "first_labels": contents.vocabulary.names[:5],
        "channels": weights.shape[1],
        "kept": {
            "fewest": int(counts.min()),
            "median": int(counts.median()),
            "most": int(counts.max()),
            "percent": 100 * int(counts.sum()) / (weights.shape[0] * weights.shape[1]),
        },
        "weights": str(weights.dtype).removeprefix("torch."),
        "layout": weights.layout,
        "weight_bytes": weights.nbytes,
        "file_bytes": path.stat().st_size,
        "selected": [_describe_class(contents, position) for position in positions],
    }


def _class_weights(contents: Contents, position: int) -> Tensor:
    """float32 [F]."""
    return contents.weights.rows(slice(position, position + 1)).dense()[0]


def _describe_class(contents: Contents, position: int) -> Record:
    weights = _class_weights(contents, position)
    strongest = weights.abs().argsort(descending=True, stable=True)[:_STRONGEST]
    return {
        "label": contents.vocabulary.names[position],
        "position": position,
        "kept": int(contents.counts[position]),
        "strongest_channels": strongest[weights[strongest] != 0].tolist(),
    }


def as_lines(facts: Record) -> list[str]:
    """The result of `describe`, for reading."""
    kept, templates = facts["kept"], facts["templates"]
    options = [f"{name} {facts[name]}" for name in ("keep", "elbow", "score") if facts[name]]
    options += [name for name in ("calibrated", "adapted") if facts[name]]
    more = ", …" * (facts["classes"] > len(facts["first_labels"]))
    rows = [
        ("model", facts["model"] or "none that has a name"),
        ("method", ", ".join([facts["method"], *options])),
        ("prompts", "its own" if templates is None else f"{len(templates)} domain templates"),
        ("classes", f"{facts['classes']:,}: {quote_some(facts['first_labels'])}{more}"),
        *[("levels", str(facts["levels"]))] * (facts["levels"] > 1),
        ("channels", f"{facts['channels']:,}, of which {kept['percent']:.1f}% are kept"),
        ("per class", f"fewest {kept['fewest']}, median {kept['median']}, most {kept['most']}"),
        ("weights", f"{facts['weights']}, {facts['layout']}, {facts['weight_bytes']:,} bytes"),
        ("file", f"{facts['file_bytes']:,} bytes"),
    ]
    for one in facts["selected"]:
        strongest = ", ".join(map(str, one["strongest_channels"])) or "none"
        text = f"{one['label']}: keeps {one['kept']} channels; strongest: {strongest}"
        rows.append((f"class {one['position']}", text))
    return [terminal_text(f"{name:<10} {text}") for name, text in rows]


def plot_classes(contents: Contents, positions: list[int], path: Path) -> None:
    """For each class, its weight on every channel, above a strip that shows its mask."""
    from matplotlib.colors import ListedColormap

    from prefer_fast.evaluation.canvas import BLUE, canvas, caption

    channels = contents.weights.shape[1]
    with canvas(path, 9, 2.2 * len(positions) + 0.3) as figure:
        ratios = [6, 1] * len(positions)
        grid = figure.subplots(len(ratios), sharex=True, height_ratios=ratios)
        for position, above, strip in zip(positions, grid[::2], grid[1::2], strict=True):
            weights, kept = _class_weights(contents, position), int(contents.counts[position])
            # The file holds no mask: a dropped channel is a zero weight.
            mask = torch.ones(channels, dtype=torch.bool) if kept == channels else weights != 0
            label = caption(contents.vocabulary.names[position], 70)
            above.vlines(range(channels), 0, weights.numpy(), color=BLUE, lw=1)
            above.set(title=f"{label}: {kept} of {channels} channels kept", ylabel="weight")
            colours = ListedColormap(["white", BLUE])
            strip.imshow(mask[None].numpy(), colours, vmin=0, vmax=1, aspect="auto")
            strip.set(yticks=[], ylabel="mask")
        grid[-1].set_xlabel("channel")
