"""The benchmark's table, JSON file and plot."""

import json
import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from html import escape
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from benchmarks.contenders import OURS
from benchmarks.results import Result
from benchmarks.targets import verdicts
from prefer_fast.ops import resolve_backend


def describe_machine(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in ("torch", "triton", "numpy", "flashlib", "faiss-cpu", "numba"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else _processor(),
        "backend": resolve_backend("auto", device),
        "threads": torch.get_num_threads(),
        "load_average": os.getloadavg()[0] if hasattr(os, "getloadavg") else None,
        "copy_bytes_per_second": timing.copy_bandwidth(device),
        "matrix_flops": timing.matrix_rate(device, torch.float16 if on_gpu else torch.float32),
        "versions": versions,
    }


def _processor() -> str:
    with suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return platform.machine()


def _line(label: object, cells: tuple[str, ...]) -> str:
    return f"{label!s:<52}" + "".join(f" {cell:>11}" for cell in cells)


def heading(machine: dict[str, Any], baselines: list[str]) -> str:
    headings = ("clock", "median µs", "spread", *baselines, "of limit", "peak MB")
    return (
        f"{machine['device']}, {machine['backend']} back end: "
        f"copies {machine['copy_bytes_per_second'] / 1e9:,.0f} GB/s, "
        f"multiplies {machine['matrix_flops'] / 1e12:,.2f} TFLOP/s\n"
        "Under each baseline is its time over ours, so above 1 we are faster. "
        "`product` is the bare matrix product.\n\n" + _line("case", headings)
    )


def table_rows(result: Result, baselines: list[str]) -> str:
    peak = result.peak_bytes[OURS]
    lines: list[str] = []
    for clock, timings in (("wall", result.wall), ("graph", result.graph)):
        if not timings:
            continue
        ours = timings[OURS]
        ratios = [result.speedup(name, graphed=clock == "graph") for name in baselines]
        cells = (
            clock,
            f"{ours.median * 1e6:,.1f}" if ours.median < 0.01 else f"{ours.median * 1e6:,.0f}",
            f"{ours.spread:.0%}",
            *("-" if ratio is None else f"{ratio:.2f}" for ratio in ratios),
            f"{result.least_seconds / ours.median:.0%}",
            "-" if peak is None else f"{peak / 1e6:,.1f}",
        )
        lines.append(_line("" if lines else result.case, cells))
    lines += [f"  left out {name}: {reason}" for name, reason in result.left_out.items()]
    return "\n".join(lines)


def target_summary(results: list[Result]) -> str:
    judged = [(result.case, verdict) for result in results for verdict in verdicts(result)]
    lines = [
        f"  {'met' if verdict.met else 'MISSED':<6} {case}: {verdict.figure:.2f} {verdict.target}, "
        f"against {verdict.least:.2f}"
        for case, verdict in judged
    ]
    met = sum(verdict.met for _, verdict in judged)
    return "\n".join([f"\nTargets met: {met} of {len(judged)}", *lines])


def write_json(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    records = [
        {
            **asdict(result.case),
            "wall_seconds": {name: value._asdict() for name, value in result.wall.items()},
            "graph_seconds": {name: value._asdict() for name, value in result.graph.items()},
            "peak_bytes": result.peak_bytes,
            "left_out": result.left_out,
            "share_of_limit": result.least_seconds / result.device_seconds,
            "targets": [{**verdict._asdict(), "met": verdict.met} for verdict in verdicts(result)],
        }
        for result in results
    ]
    path.write_text(json.dumps({"machine": machine, "results": records}, indent=1) + "\n")


def write_plot(path: Path, machine: dict[str, Any], results: list[Result]) -> None:
    """A bar for each case's speed-up, as SVG, because GPU hosts seldom have a plotting library."""
    speedups = [result.speedup() or 0 for result in results]
    left, unit, bottom = 440, 400 / max([1, *speedups]), 40 + 22 * len(results)
    title = f"Speed-up over the best baseline, by wall clock, on {machine['device']}"
    marks = [f'<text x="10" y="20" font-weight="bold">{escape(title)}</text>']
    for row, (result, speedup) in enumerate(zip(results, speedups, strict=True)):
        top, width = 36 + 22 * row, speedup * unit
        colour = "#2a6fb0" if speedup >= 1 else "#c8642b"
        marks += [
            f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{result.case}</text>',
            f'<rect x="{left}" y="{top}" width="{width:.1f}" height="16" fill="{colour}"/>',
            f'<text x="{left + width + 6:.1f}" y="{top + 13}">{speedup:.2f}×</text>',
        ]
    marks.append(f'<path d="M{left + unit:.1f} 30V{bottom}" stroke="#555" stroke-dasharray="3"/>')
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{bottom + 10}" '
        'font-family="sans-serif" font-size="13" style="background:white">\n'
        + "\n".join(marks)
        + "\n</svg>\n",
        encoding="utf-8",
    )
