"""`prefer-fast inspect`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from prefer_fast.cli.running import quiet_pipe
from prefer_fast.errors import PreferError
from prefer_fast.output.destinations import text_output
from prefer_fast.output.overwriting import PLOT, protect_inputs

_MOST_PLOTTED = 16


def inspect(
    file: Annotated[Path, Argument(help="A file from `build`.")],
    label: Annotated[
        list[str] | None,
        Option("--label", "--class", help="A class to look at, by name or id. Repeatable."),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(help="Draw the weights and mask of each --label, or of the first class, here."),
    ] = None,
    format: Literal["table", "json"] = "table",
) -> None:
    """Show a classifier's model, method, size and channel counts."""
    from prefer_fast.classifier import file_format
    from prefer_fast.classifier.choosing import find_classes
    from prefer_fast.evaluation import inspection

    protect_inputs(plot, [file], PLOT)
    contents = file_format.load(file)
    positions = find_classes(contents.vocabulary, label) if label else [0] * bool(plot)
    if plot:
        if len(positions) > _MOST_PLOTTED:
            raise PreferError(f"a plot holds {_MOST_PLOTTED} classes at most; got {len(positions)}")
        inspection.plot_classes(contents, positions, plot)
    facts = inspection.describe(contents, file, positions)
    with quiet_pipe(), text_output(None) as stream:
        lines = [json.dumps(facts)] if format == "json" else inspection.as_lines(facts)
        print(*lines, sep="\n", file=stream)
