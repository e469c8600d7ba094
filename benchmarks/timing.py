"""Clocks, peak memory, and the limits of the device measured with the same clocks."""

import ctypes
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.contenders import Contender
from prefer_fast.classifier.head import Head
from prefer_fast.ops import masked_logits
from prefer_fast.runtime.devices import own_cores

ROUND_SECONDS = 0.02
SPIN_SECONDS = 0.01  # for which one library's idle threads would take a core from the next
CPU_CACHE_BYTES = 32 << 20
MOST_COPIES = 512
_NOT_LINUX = (AttributeError, OSError, TypeError)


class Timing(NamedTuple):
    median: float  # seconds a call
    spread: float  # the slowest round less the fastest, over the median


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _bytes_of(argument: Any) -> int:
    return argument.weights.nbytes if isinstance(argument, Head) else argument.nbytes


def _rotation(contender: Contender, device: torch.device) -> list[Callable[[], Any]]:
    """Calls on enough copies of the inputs to fill the cache twice, so that none finds its own."""
    on_gpu = device.type == "cuda"
    cache_bytes = (
        torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else CPU_CACHE_BYTES
    )
    size = sum(map(_bytes_of, contender.arguments))
    extra = min(MOST_COPIES - 1, 2 * cache_bytes // size)
    copies = [contender.arguments, *(deepcopy(contender.arguments) for _ in range(extra))]
    calls: list[Callable[[], Any]] = [
        partial(contender.function, *arguments) for arguments in copies
    ]
    for call in calls:
        call()  # compiling, and whatever else a first call prepares, is not timed or captured
    return calls


def _stopwatch(calls: list[Callable[[], Any]], device: torch.device) -> Callable[[], float]:
    """A function that times one round of `calls`, in turn, and gives the seconds for each."""
    turns = cycle(calls)

    def run(count: int) -> float:
        _wait(device)
        time.sleep(SPIN_SECONDS if device.type == "cpu" else 0)
        start = time.perf_counter()
        for call in islice(turns, count):
            call()
        _wait(device)
        return (time.perf_counter() - start) / count

    count = 1
    while run(count) * count < ROUND_SECONDS:
        count *= 2
    return partial(run, count)


def _capture(calls: Sequence[Callable[[], Any]]) -> "torch.cuda.CUDAGraph":
    graph = torch.cuda.CUDAGraph()
    # The outer context puts the stream back, which a failed capture does not.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def _graph_stopwatch(calls: list[Callable[[], Any]], device: torch.device) -> Callable[[], float]:
    """The same with Python and launches taken out: the calls are replayed as one CUDA graph."""
    try:
        graph = _capture(calls)
    except Exception:
        # A failed capture leaves the random generator unusable until one succeeds.
        _capture([partial(torch.ones, 1, device=device)])
        raise
    replay = _stopwatch([graph.replay], device)
    return lambda: replay() / len(calls)


def race(
    contenders: dict[str, Contender],
    device: torch.device,
    rounds: int,
    graphed: bool = False,
    guard: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> dict[str, Timing]:
    """Time the contenders in interleaved rounds, so that drift in the clocks touches all alike.

    Each is set up inside `guard(name)`, and left out if that swallows its failure.
    """
    watches = {}
    for name, contender in contenders.items():
        if contender.capturable or not graphed:
            with guard(name):
                stopwatch = _graph_stopwatch if graphed else _stopwatch
                watches[name] = stopwatch(_rotation(contender, device), device)
    laps = [[watch() for watch in watches.values()] for _ in range(rounds)]
    timings = {}
    for name, seconds in zip(watches, zip(*laps, strict=True), strict=True):
        median = statistics.median(seconds)
        timings[name] = Timing(median, (max(seconds) - min(seconds)) / median)
    return timings


@contextmanager
def busy_cores() -> Iterator[None]:
    """Other processes want every core but one, and rounds last through several time slices."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch(f"{__name__}.ROUND_SECONDS", 0.2))
        for _ in range(own_cores() - 1):
            spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.enter_context(spinner)
            stack.callback(spinner.kill)
        yield


def call_with_peak(contender: Contender, device: torch.device) -> tuple[Any, int | None]:
    """The answer, and the most bytes that making it took. A CPU's are known only on Linux."""
    call = partial(contender.function, *contender.arguments)
    call()  # libraries allocate on first use, and packed weights get their copy
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(), torch.cuda.max_memory_allocated(device) - before
    try:
        before = _resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    except _NOT_LINUX:
        return call(), None
    return call(), max(0, _resident("VmHWM") - before)


def held_over_packed(contender: Contender) -> float | None:
    """The memory that fresh weights on a CPU take after a call, over their `nbytes`. Linux only."""
    images, weights = deepcopy(contender.arguments)
    try:
        before = _resident("VmRSS")
        contender.function(images, weights)
        return 1 + max(0, _resident("VmRSS") - before) / _bytes_of(weights)
    except _NOT_LINUX:
        return None


def _resident(field: str) -> int:
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would count, and its reuse would not
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


@cache
def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written, a second."""
    source = torch.ones(1 << (28 if device.type == "cuda" else 26), device=device)
    copy = Contender(torch.Tensor.copy_, (torch.empty_like(source), source))
    return 2 * source.nbytes / race({"copy": copy}, device, 5)["copy"].median


@cache
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second in a large square product of random numbers."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    # Ours as well, because on some CPUs it reaches a faster library than `linear` does.
    routes: dict[str, Any] = {"theirs": torch.nn.functional.linear, "ours": masked_logits}
    squares = {name: Contender(route, (matrix, matrix.clone())) for name, route in routes.items()}
    return 2 * size**3 / min(race(squares, device, 5).values()).median
