"""The `prefer-fast` command. Commands import torch inside their bodies, so `--help` is instant."""

import logging
import sys

import typer

from prefer_fast.errors import PreferError

app = typer.Typer(
    help="Turn a list of labels into a CLIP classifier that holds up under domain shift.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _group() -> None:
    logging.basicConfig(format="%(message)s")


def main() -> None:
    try:
        app()
    except PreferError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
