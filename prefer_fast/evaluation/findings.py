"""What an evaluation found, and the ways to slice it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]


@dataclass
class Findings:
    """`datasets` describes what was measured. Each of `results` names its data and model."""

    datasets: list[Record] = field(default_factory=list)
    results: list[Record] = field(default_factory=list)


def group_by(records: Iterable[Record], key: str) -> dict[Any, list[Record]]:
    """In the order of first appearance."""
    groups: dict[Any, list[Record]] = {}
    for record in records:
        groups.setdefault(record.get(key), []).append(record)
    return groups
