"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from prefer_fast import choices

Model = Annotated[
    str | None,
    Option(
        help="An open_clip model, as NAME, NAME/PRETRAINED, hf-hub:REPO or a folder.",
        show_default=choices.DEFAULT_MODEL,
    ),
]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda where there is one")
]
Backend = Annotated[choices.Backend, Option(help="auto means Triton on a CUDA device.")]
Precision = Annotated[choices.Precision, Option(help="What the encoders compute in.")]
Templates = Annotated[
    Path | None, Option(help="Your own templates, one a line, with {} or {c} for the label.")
]
Prompts = Annotated[
    Path | None, Option(help="Sentences for each class: from `prompts`, or CuPL-style JSON.")
]
