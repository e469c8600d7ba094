"""Check and time one case."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.contenders import NOT_RIVALS, OURS, WrongAnswer, prepare
from benchmarks.inputs import RealInputs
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
    held_over_packed: float | None = None  # for int8 and sparse weights on a CPU

    def speedup(self, *names: str, graphed: bool = False) -> float | None:
        """Over the fastest of these contenders, or of every rival; None where none ran."""
        timings = self.graph if graphed else self.wall
        wanted = set(names) or set(timings) - NOT_RIVALS
        seconds = [timings[name].median for name in wanted & set(timings)]
        return min(seconds) / timings[OURS].median if seconds else None

    @property
    def device_seconds(self) -> float:
        return (self.graph or self.wall)[OURS].median

    @property
    def least_seconds(self) -> float:
        return max(self.copy_seconds, self.matrix_seconds)


def measure(
    case: Case,
    device: torch.device,
    rounds: int,
    baselines: Sequence[str],
    real: RealInputs | None = None,
) -> Result:
    contest = prepare(case, device, baselines, real)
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
    shrunk = case.storage in ("int8", "sparse") and not on_gpu
    held = timing.held_over_packed(right[OURS]) if shrunk else None
    return Result(case, wall, graph, peaks, left_out, copy_seconds, contest.operations / rate, held)
