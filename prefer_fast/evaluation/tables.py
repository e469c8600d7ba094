"""Findings as tables to read."""

from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from prefer_fast.evaluation.findings import Findings, Record, group_by

Summary = Callable[[list[Record]], str]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(findings: Findings) -> Iterator[Table]:
    for analysis, records in group_by(findings.results, "analysis").items():
        for model, of_model in group_by(records, "model").items():
            for table in _LAYOUTS[analysis](of_model):
                yield table._replace(title=f"{table.title} ({model})")


def _share(percent: float) -> str:
    return f"{percent:.0f}%" if percent >= 9.5 else f"{percent:.1f}%"


def _interval(record: Record, name: str, sign: str = "") -> str:
    if name not in record:
        return ""
    value, low, high = (format(record[name + end], f"{sign}.2f") for end in ("", "_low", "_high"))
    return f"{value} [{low}, {high}]"


def _mean_of(field: str, style: Callable[[float], str]) -> Summary:
    return lambda cells: style(fmean(cell[field] for cell in cells)) if field in cells[0] else ""


_KEPT = {"kept": _mean_of("kept", _share)}


def _by_data(
    title: str,
    records: list[Record],
    name: Callable[[Record], str],
    summaries: Mapping[str, Summary] = _KEPT,
) -> Table:
    """Top-1 with a column for each data set, their mean, and `summaries` of each row."""
    columns = list(group_by(records, "data"))
    named = (record | {"row": name(record)} for record in records)
    rows = []
    for row, cells in group_by(named, "row").items():
        top1 = {cell["data"]: cell["top1"] for cell in cells}
        digits = ".1f" if cells[0].get("source") == "reported" else ".2f"
        figures = [format(top1[data], digits) if data in top1 else "" for data in columns]
        if len(columns) > 1:
            figures.append(format(fmean(top1.values()), digits) if all(figures) else "")
        rows.append([row, *figures, *(summary(cells) for summary in summaries.values())])
    return Table(title, ["method", *columns, *["mean"] * (len(columns) > 1), *summaries], rows)


def _methods(records: list[Record]) -> Iterator[Table]:
    datasets = group_by(records, "data")
    for data, of_data in datasets.items():
        domains = [domain for domain in group_by(of_data, "domain") if domain is not None]
        header, top1, top5 = ["method", *domains, "mean [95% interval]"], [], []
        for method, (*each, mean) in group_by(of_data, "method").items():
            extras = [_interval(mean, "gain", "+"), _share(mean["kept"])]
            top1.append(
                [method, *(f"{r['top1']:.2f}" for r in each), _interval(mean, "top1"), *extras]
            )
            top5.append([method, *(f"{r['top5']:.2f}" for r in each), _interval(mean, "top5")])
        yield Table(f"{data}: top-1", [*header, "over zero-shot", "kept"], top1)
        yield Table(f"{data}: top-5", header, top5)
    if len(datasets) > 1:
        means = group_by(records, "domain")[None]
        yield _by_data("All data: top-1", means, lambda record: record["method"])


def _beside_reported(title: str) -> Callable[[list[Record]], Iterator[Table]]:
    def name(record: Record) -> str:
        return record["method"] + (" (reported)" if record["source"] == "reported" else "")

    return lambda records: iter([_by_data(title, records, name)])


def _figure3(records: list[Record]) -> Iterator[Table]:
    for data, (zero_shot, *drawn) in group_by(records, "data").items():
        header = ["prompts"]
        for method in group_by(drawn, "method"):
            header += [method, "p: zero-shot", *["p: ensemble"] * (method != "ensemble")]
        rows = []
        for count, cells in group_by(drawn, "prompts").items():
            rows.append([str(count)])
            for cell in cells:
                rows[-1] += [f"{cell['top1']:.2f} ± {cell['standard_error']:.2f}"]
                rows[-1] += [f"{cell['p_zero_shot']:.3f}"]
                rows[-1] += [f"{cell['p_ensemble']:.3f}"] * (cell["method"] != "ensemble")
        title = (
            f"Figure 3, {data}: top-1 ± standard error over {len(drawn[0]['draws'])} draws, "
            f"with Wilcoxon's p; zero-shot has {zero_shot['top1']:.2f}"
        )
        yield Table(title, header, rows)


def _figure4(records: list[Record]) -> Iterator[Table]:
    for data, of_data in group_by(records, "data").items():
        rows = []
        for method, cells in group_by(of_data, "method").items():
            spreads = [f"{cell['mean']:.3f} ± {cell['deviation']:.3f}" for cell in cells]
            separation = cells[0]["separation"]
            rows.append([method, *spreads, "" if separation is None else f"{separation:.2f}"])
        title = f"Figure 4, {data}: cosine similarity ± standard deviation"
        yield Table(title, ["method", *group_by(of_data, "pairs"), "separation"], rows)


def _channels(records: list[Record]) -> Iterator[Table]:
    def name(record: Record) -> str:
        return record["method"] + (f", keep {record['budget']:g}%" if record["budget"] else "")

    yield _by_data("Top-1 against the share of channels kept", records, name)


def _masks(records: list[Record]) -> Iterator[Table]:
    def name(record: Record) -> str:
        calibration = record["calibration"]
        return record["method"] + (f", calibrated ({calibration})" if calibration else "")

    sizes = {place: _mean_of(f"{place}_bytes", "{:,.0f}".format) for place in ("file", "memory")}
    yield _by_data("Top-1 against bytes a class", records, name, _KEPT | sizes)


def _adapt(records: list[Record]) -> Iterator[Table]:
    titles = {
        "unlabelled": "Adapting without labels: top-1",
        "uneven": "Adapting without labels to few or unequal classes: top-1",
        "examples": "Adapting to labelled examples: top-1 on the other images",
    }

    def worst(cells: list[Record]) -> str:
        change = min(cell["worst_change"] for cell in cells)
        return "" if cells[0]["method"] == "unadapted" else f"{change:+.2f}"

    for group, own in group_by(records, "group").items():
        yield _by_data(
            titles[group], own, "{0[setting]}: {0[method]}".format, {"worst trial": worst}
        )


_LAYOUTS: dict[str, Callable[[list[Record]], Iterator[Table]]] = {
    "methods": _methods,
    "table2": _beside_reported("Table 2: top-1"),
    "table3": _beside_reported("Table 3, the ablations: top-1"),
    "figure3": _figure3,
    "figure4": _figure4,
    "channels": _channels,
    "masks": _masks,
    "adapt": _adapt,
}
