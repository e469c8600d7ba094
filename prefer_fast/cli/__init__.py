"""The `prefer-fast` command. Commands import torch inside their bodies, so `--help` is instant."""

import atexit
import gc
import io
import logging
import os
import sys

import typer

from prefer_fast.cli.adapt import adapt
from prefer_fast.cli.build import build
from prefer_fast.cli.classify import classify
from prefer_fast.cli.edit import edit
from prefer_fast.cli.embed import embed
from prefer_fast.cli.evaluate import evaluate
from prefer_fast.cli.inspect import inspect
from prefer_fast.cli.prompts import prompts
from prefer_fast.errors import PreferError, first_line, is_out_of_memory

app = typer.Typer(
    help="Turn a list of labels into a CLIP classifier that holds up under domain shift.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (build, classify, embed, edit, adapt, inspect, prompts, evaluate):
    app.command()(command)


def main() -> None:
    """Exit with 0 for success, 1 if some images or classes failed, and 2 for a mistake."""
    _log_only_our_own()
    # Importing torch makes a million objects, and sweeping them again and again takes a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], "prefer-fast", standalone_mode=False))
    except typer.TyperException as error:
        message = error.format_message()
    except (PreferError, OSError) as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        message = f"out of memory: {first_line(error)}"

    from prefer_fast.output import terminal_text

    print(f"error: {terminal_text(' '.join(message.splitlines()))}", file=sys.stderr)
    sys.exit(2)


def _log_only_our_own() -> None:
    """Libraries log their failures before raising them, which would say each mistake twice."""
    handler = logging.StreamHandler()
    handler.addFilter(logging.Filter("prefer_fast"))
    logging.basicConfig(format="%(message)s", handlers=[handler], level=logging.INFO)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
