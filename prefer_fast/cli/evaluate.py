"""`prefer-fast evaluate`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from prefer_fast import choices
from prefer_fast.cli import options
from prefer_fast.cli.running import exit_if_failed, quiet_pipe
from prefer_fast.errors import PreferError
from prefer_fast.evaluation import settings
from prefer_fast.output.destinations import format_of, text_output
from prefer_fast.output.overwriting import PLOT, protect_inputs
from prefer_fast.runtime.files import check_writable

_PLOTS, _DRAWS = Path("plots"), settings.Settings.draws


def _repeatable(purpose: str, kind: object, default: str, *more: str) -> Any:
    """Typer cannot check a list against a Literal, so `Settings` does."""
    names = "|".join((*get_args(kind), *more))
    return Option(help=f"{purpose} Repeatable.", metavar=f"[{names}]", show_default=default)


def evaluate(
    data: Annotated[
        list[str],
        Argument(
            help="Folders of DOMAIN/CLASS/ or CLASS/, list files or embeddings files. "
            "DATA@LABELS gives one of them its own labels."
        ),
    ],
    classifier: Annotated[
        Path | None, Option(help="Measure this saved classifier, and suggest a --min-score.")
    ] = None,
    min_score: options.MinScore = None,
    analysis: Annotated[
        list[str] | None, _repeatable("What to measure.", settings.Analysis, "methods", "all")
    ] = None,
    method: Annotated[
        list[str] | None, _repeatable("What to compare.", choices.Method, "all four")
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(help="Also try this budget: 128, 0.25 or 25%. Repeatable.", metavar="BUDGET"),
    ] = None,
    weights: Annotated[
        list[str] | None, _repeatable("How weights are stored.", choices.WeightType, "float16")
    ] = None,
    labels: Annotated[
        Path | None, Option(help="Classify against these, leaving out images of other classes.")
    ] = None,
    split: Annotated[settings.Split, Option(help="For data that has splits.")] = "all",
    format: Annotated[
        settings.ReportFormat | None, Option(show_default="the output's suffix, or table")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the results here.")] = None,
    plots: Annotated[Path, Option(help="The folder for figures.")] = _PLOTS,
    model: options.Model = None,
    templates: options.Templates = None,
    prompts: options.Prompts = None,
    draws: Annotated[
        int, Option(min=2, help="Draws of prompts for each point of figure3.")
    ] = _DRAWS,
    seed: Annotated[int, Option(min=0, max=2**32, help="For figure3 and figure4.")] = 0,
    cache: Annotated[
        Path | None,
        Option(help="Where image embeddings are kept.", show_default="~/.cache/prefer-fast/images"),
    ] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Encode every image afresh.")] = False,
    name_column: options.NameColumn = None,
    id_column: options.IdColumn = None,
    device: options.Device = None,
    precision: options.Precision = "auto",
    backend: options.Backend = "auto",
) -> None:
    """Measure a saved classifier, or compare the methods, on labelled images."""
    sources = [_with_labels(text, labels) for text in data]
    protect_inputs(
        output, [*(path for source in sources for path in source), templates, prompts, classifier]
    )
    if (name_column or id_column) and not any(file for _, file in sources):
        raise PreferError("--name-column and --id-column describe a label file, which is missing")
    if output is not None:
        check_writable(output)
    style = format or format_of(output, settings.ReportFormat)
    image_cache = None if no_cache else cache or settings.default_cache()
    if classifier:
        if (
            analysis
            or method
            or keep
            or weights
            or templates
            or prompts
            or any(f for _, f in sources)
        ):
            raise PreferError("a --classifier has its own labels, prompts, method and weights")
        if (plots, draws, seed) != (_PLOTS, _DRAWS, 0):
            raise PreferError("--plots, --draws and --seed go with --analysis, not --classifier")

        from prefer_fast.classifier.api import Classifier
        from prefer_fast.evaluation.saved import evaluate_classifier
        from prefer_fast.evaluation.saved_report import write_reports

        runtime: Any = {"device": device, "precision": precision, "backend": backend}
        loaded = Classifier.load(classifier, model=model, **runtime)
        measure = partial(evaluate_classifier, split=split, min_score=min_score, cache=image_cache)
        reports = [measure(loaded, path) for path, _ in sources]
        with quiet_pipe(), text_output(output) as stream:
            write_reports(reports, style, stream)
        return _exit_if_any_failed(reports)
    if min_score is not None:
        raise PreferError("--min-score goes with --classifier")
    chosen: Any = {"methods": method or settings.METHODS, "weights": weights or ["float16"]}
    plan = settings.Settings(
        analyses=settings.parse_analyses(analysis or ["methods"]),
        keeps=[budget for budget in map(options.parse_keep, keep or []) if budget is not None],
        model=model,
        templates=templates,
        prompts=prompts,
        draws=draws,
        seed=seed,
        cache=image_cache,
        device=device,
        precision=precision,
        backend=backend,
        **chosen,
    )

    from prefer_fast.evaluation import report, study
    from prefer_fast.evaluation.datasets import Dataset
    from prefer_fast.evaluation.plots import PLOTS, plot_path, save_plots
    from prefer_fast.labels import read_labels

    read = partial(read_labels, name_column=name_column, id_column=id_column)
    datasets = [Dataset.open(path, read(file) if file else None, split) for path, file in sources]
    if figures := PLOTS.keys() & set(plan.analyses):
        _make_folder(plots)
    for figure in figures:
        protect_inputs(plot_path(plots, figure), [], PLOT)
    findings = study.evaluate(datasets, plan)
    if style != "table" or output:
        print(*report.describe_data(findings), sep="\n", file=sys.stderr)
    with quiet_pipe(), text_output(output) as stream:
        report.write_findings(findings, style, stream)
    for path in save_plots(findings, plots):
        print(f"saved {path}", file=sys.stderr)
    _exit_if_any_failed(findings.datasets)


def _exit_if_any_failed(datasets: list[dict[str, Any]]) -> None:
    failed, scored = (sum(one[key] for one in datasets) for key in ("failed", "images"))
    exit_if_failed(failed, failed + scored)


def _with_labels(text: str, labels: Path | None) -> tuple[Path, Path | None]:
    """`DATA@LABELS` is split only where the whole is not a path and the first part is."""
    if not Path(text).exists():
        for at, character in enumerate(text):
            if character == "@" and at and Path(text[:at]).exists():
                return Path(text[:at]), Path(text[at + 1 :])
    return Path(text), labels


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PreferError(f"cannot save plots in {folder}: {error.strerror}") from error
    check_writable(folder / "figure.png")
