"""Measure one case, and judge it against the targets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.contenders import OURS, PRODUCT, WrongAnswer, prepare
from prefer_fast.errors import first_line


@dataclass(frozen=True)
class Result:
    case: Case
    wall: dict[str, timing.Timing]
    graph: dict[str, timing.Timing]  # empty without a GPU
    peak_bytes: dict[str, int | None]
    left_out: dict[str, str]  # baselines that failed, and why
    copy_seconds: float  # the least bytes, at the copy bandwidth
    matrix_seconds: float  # the product's operations, at the matrix rate

    def speedup(self, *names: str, graphed: bool = False) -> float | None:
        """Over the fastest of these contenders, or of every rival; None where none ran."""
        timings = self.graph if graphed else self.wall
        wanted = set(names) or set(timings) - {OURS, PRODUCT}
        seconds = [timings[name].median for name in wanted & set(timings)]
        return min(seconds) / timings[OURS].median if seconds else None

    @property
    def device_seconds(self) -> float:
        return (self.graph or self.wall)[OURS].median

    @property
    def least_seconds(self) -> float:
        return max(self.copy_seconds, self.matrix_seconds)


def measure(case: Case, device: torch.device, rounds: int, baselines: Sequence[str]) -> Result:
    contest = prepare(case, device, "compiled" in baselines)
    peaks, left_out = {}, {}

    @contextmanager
    def guard(name: str, clock: str = "") -> Iterator[None]:
        """A baseline may fail in any way, and loses only the figure that it failed at."""
        try:
            yield
        except Exception as error:
            if name == OURS:
                raise
            left_out[name + clock] = first_line(error)

    for name, contender in contest.contenders.items():
        if name in (OURS, *baselines):
            with guard(name):
                answer, peak = timing.call_with_peak(contender, device)
                if not contest.is_right(name, answer):
                    raise WrongAnswer(f"{name} gave a wrong answer for {case}")
                peaks[name] = peak
                del answer
    right = {name: contest.contenders[name] for name in peaks}
    on_gpu = device.type == "cuda"
    wall = timing.race(right, device, rounds, guard=partial(guard, clock=" by wall clock"))
    graph = {}
    if on_gpu:
        graph = timing.race(right, device, rounds, True, partial(guard, clock=" as a graph"))
    rate = timing.matrix_rate(device, getattr(torch, case.dtype) if on_gpu else torch.float32)
    copy_seconds = contest.least_bytes / timing.copy_bandwidth(device)
    return Result(case, wall, graph, peaks, left_out, copy_seconds, contest.operations / rate)


class Verdict(NamedTuple):
    target: str
    figure: float
    least: float

    @property
    def met(self) -> bool:
        return self.figure >= self.least


def verdicts(result: Result) -> list[Verdict]:
    """The targets that bear on this case. Speed-ups are by wall clock."""
    case, speedup = result.case, result.speedup
    bandwidth = ("share of copy bandwidth", result.copy_seconds / result.device_seconds)
    top_five = case.operation == "topk" and case.k == 5
    found: list[tuple[str, float | None, float]]
    if not result.graph:
        found = [("over eager", speedup("eager"), 1)]
    elif case.operation == "paper" and case.classes >= 21_841:
        found = [("over compiled", speedup("compiled"), 2), ("over eager", speedup("eager"), 5)]
        found.append((*bandwidth, 0.7))
    elif case.operation == "stable" and case.classes >= 21_841:
        found = [(*bandwidth, 0.8)]
    elif top_five and case.batch >= 256 and case.classes >= 100_000:
        found = [
            ("over eager and compiled", speedup("eager", "compiled"), 3),
            ("over flash_knn", speedup("flash_knn"), 2),
            ("of the bare product's speed", speedup(PRODUCT), 1 / 1.3),
        ]
    elif top_five and case.batch <= 16 and case.classes == 1_000_000:
        shrunk = case.storage in ("int8", "sparse")
        found = [("over the best baseline", speedup(), 2) if shrunk else (*bandwidth, 0.85)]
    elif top_five and case.batch <= 256 and case.classes == 345:
        found = [("over eager", speedup("eager"), 2)]
    else:
        found = [("over the best baseline", speedup(), 0.95)]
    peak = result.peak_bytes[OURS]
    if result.graph and peak and case.operation == "topk" and case.classes >= 100_000:
        found.append(("times smaller than [B, C]", 2 * case.batch * case.classes / peak, 8))
    return [Verdict(name, figure, least) for name, figure, least in found if figure is not None]
