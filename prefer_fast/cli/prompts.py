"""`prefer-fast prompts`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from prefer_fast.cli import options
from prefer_fast.errors import PreferError
from prefer_fast.prompts import instructions


def prompts(
    labels: Annotated[Path, Argument(help="A label file: text, CSV, TSV, JSON or YAML.")],
    output: Annotated[
        Path, Option("--output", "-o", help="The JSON Lines file to write, or to resume.")
    ],
    name_column: options.NameColumn = None,
    id_column: options.IdColumn = None,
    domains: Annotated[
        int, Option(help="How many visual domains to describe each class in.")
    ] = instructions.DEFAULT_DOMAINS,
    model: Annotated[str, Option(help="The LLM to ask.")] = instructions.DEFAULT_LLM,
    base_url: Annotated[
        str | None,
        Option(help="An OpenAI-compatible server.", show_default="OPENAI_BASE_URL, or OpenAI"),
    ] = None,
    api_key_env: Annotated[
        str | None,
        Option(help="The environment variable that holds this server's key.", metavar="NAME"),
    ] = None,
    concurrency: Annotated[
        int, Option(help="The most requests in flight at once.")
    ] = instructions.DEFAULT_CONCURRENCY,
    max_tokens: Annotated[
        int | None, Option(help="The most tokens in one answer.", show_default="set by --domains")
    ] = None,
    timeout: Annotated[
        float, Option(help="Seconds to wait for one answer.")
    ] = instructions.DEFAULT_TIMEOUT,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count the requests and tokens, and send nothing.")
    ] = False,
) -> None:
    """Have an LLM describe each class in many visual domains.

    OPENAI_API_KEY goes only to OpenAI or OPENAI_BASE_URL. Use the result with `build --prompts`.
    """
    from prefer_fast.labels import read_labels
    from prefer_fast.prompts.generate import generate_prompts

    api_key = None if api_key_env is None else os.environ.get(api_key_env, "").strip()
    if api_key == "":  # the name is not shown, in case it is the key itself
        raise PreferError("--api-key-env must name an environment variable that holds the key")
    report = generate_prompts(
        read_labels(labels, name_column=name_column, id_column=id_column),
        output,
        domains=domains,
        model=model,
        base_url=base_url,
        api_key=api_key,
        concurrency=concurrency,
        max_tokens=max_tokens,
        timeout=timeout,
        dry_run=dry_run,
    )
    stored = f"{report.already_stored:,} already stored"
    tokens = f"{report.input_tokens:,} tokens in and {report.output_tokens:,} out"
    if dry_run:
        echo(f"Would send {report.requests:,} requests to {model}: about {tokens} ({stored}).")
        return
    echo(
        f"{report.written:,} classes written, {stored}, {len(report.failed):,} failed; "
        f"{report.requests:,} requests, {tokens}.",
        err=True,
    )
    if report.failed:
        echo("Run the same command again to retry only the failed classes.", err=True)
        raise Exit(1)
