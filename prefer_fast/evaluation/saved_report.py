"""Writing what `evaluate_classifier` found."""

import json
from collections.abc import Iterator
from typing import TextIO

from prefer_fast.evaluation.findings import Record
from prefer_fast.evaluation.report import write_csv, write_table
from prefer_fast.evaluation.settings import ReportFormat
from prefer_fast.evaluation.tables import Table
from prefer_fast.labels import quote_some
from prefer_fast.output import terminal_text

_WORST_CLASSES = 20
_SECTIONS = {
    "levels": "Accuracy at each level",
    "classes": "Accuracy for each class, the worst first",
    "confusions": "The commonest confusions",
    "floors": "Floors for --min-score",
}
_HEADINGS = {"top1": "top-1", "min_score": "min-score", "top1_of_kept": "top-1 of kept"}


def write_reports(reports: list[Record], format: ReportFormat, stream: TextIO) -> None:
    if format == "json":
        stream.write(json.dumps(reports) + "\n")
    elif format == "csv":
        write_csv([row for report in reports for row in _flat(report)], stream)
    else:
        for report in reports:
            stream.writelines(f"{terminal_text(line)}\n" for line in _summary(report))
            for section, title in _SECTIONS.items():
                if rows := report[section]:
                    write_table(_table(title, rows, section == "classes"), stream)


def _flat(report: Record) -> Iterator[Record]:
    overall = {"images": report["images"]} | {key: report[key]["value"] for key in ("top1", "top5")}
    for section in ("overall", *_SECTIONS):
        for row in report.get(section, [overall]):
            yield {"data": report["data"], "section": section} | row


def _summary(report: Record) -> Iterator[str]:
    accuracies = (
        "top-{} {value:.1f}% ({low:.1f} to {high:.1f})".format(k, **report[f"top{k}"])
        for k in (1, 5)
    )
    yield f"{report['data']}: {report['images']:,} images, {', '.join(accuracies)}"
    if report["strangers"]:
        classes = quote_some(report["stranger_classes"])
        yield f"  {report['strangers']:,} more are strangers, of no class that it has: {classes}"
    yield from (f"  {note}" for note in report["notes"])


def _table(title: str, rows: list[Record], may_be_long: bool) -> Table:
    if may_be_long and len(rows) > _WORST_CLASSES:
        title, rows = f"{title}; CSV and JSON have all {len(rows):,}", rows[:_WORST_CLASSES]
    header = [_HEADINGS.get(key, key.replace("_", " ")) for key in rows[0]]
    return Table(title, header, [[_cell(*item) for item in row.items()] for row in rows])


def _cell(key: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}" if key == "min_score" else f"{value:.1f}%"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
