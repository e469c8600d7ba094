"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from prefer_fast import choices
from prefer_fast.errors import PreferError

Model = Annotated[
    str | None,
    Option(
        help="An open_clip NAME or NAME/PRETRAINED, a Hugging Face ORG/REPO, or a folder.",
        show_default=choices.DEFAULT_MODEL,
    ),
]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda where there is one")
]
Backend = Annotated[
    choices.Backend, Option(help="auto means Triton on a GPU, and Numba on an x86 CPU.")
]
Precision = Annotated[choices.Precision, Option(help="What the encoders compute in.")]
Templates = Annotated[
    Path | None, Option(help="Your own templates, one a line, with {} or {c} for the label.")
]
Prompts = Annotated[
    Path | None, Option(help="Sentences for each class: from `prompts`, or CuPL-style JSON.")
]
Method = Annotated[
    choices.Method | None, Option(help="How channels are chosen.", show_default="stable")
]
Keep = Annotated[
    str | None,
    Option(
        help="Channels to keep for each class: a count (128) or a share (0.25, 25%).",
        metavar="BUDGET",
    ),
]
NameColumn = Annotated[
    str | None, Option(help="The labels' column: its heading, or its number.", metavar="COLUMN")
]
IdColumn = Annotated[str | None, Option(help="The ids' column, likewise.", metavar="COLUMN")]
Verbatim = Annotated[
    bool, Option("--verbatim", help="Encode each label just as it is, with no template.")
]
MinScore = Annotated[float | None, Option(help="Drop each label whose cosine is below this.")]
PathList = Annotated[
    Path | None, Option(help="A file of more inputs, one path a line; - is stdin.", metavar="FILE")
]
Column = Annotated[
    str | None, Option(help="A Parquet input's column of images, paths or embeddings.")
]
KeyColumn = Annotated[
    str | None, Option(help="A Parquet input's id column, to carry through as each row's key.")
]
ClassifierOutput = Annotated[Path, Option("--output", "-o", help="The classifier file to write.")]


def parse_keep(text: str | None) -> int | float | None:
    if text is None:
        return None
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return int(text) if text.isdecimal() else float(text)
    except ValueError as error:
        raise PreferError(
            f"--keep takes a count such as 128, or a share such as 0.25 or 25%; got {text!r}"
        ) from error
