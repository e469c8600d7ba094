"""The setting that all end-to-end cases share, and their clocks."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from prefer_fast import Encoder
from prefer_fast.choices import Precision

Result = TypeVar("Result")

# Linux hands a parent's peak memory down to its child, so a small go-between starts the command.
_PEAK_MEMORY = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@dataclass
class Bench:
    encoder: Encoder
    scratch: Path
    data: Path | None
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.encoder.device.type == "cuda"

    @property
    def model(self) -> str:
        return str(self.encoder.name)

    @property
    def settings(self) -> list[str]:
        """The command-line options for this model, device and precision."""
        encoder = self.encoder
        return [
            "--model",
            self.model,
            f"--device={encoder.device}",
            "--precision",
            encoder.precision,
        ]

    def report(self, work: str, **figures: object) -> None:
        self.rows.append({"work": work, **figures})
        shown = (
            f"{name.replace('_', ' ')} {f'{value:.4g}' if isinstance(value, float) else value}"
            for name, value in figures.items()
        )
        print(f"{work}: {', '.join(shown)}", flush=True)

    def timed(self, work: Callable[[], Result], rounds: int = 1) -> tuple[float, Result]:
        """The median wall-clock seconds, and the last result."""
        seconds = []
        for _ in range(rounds):
            start = time.perf_counter()
            result = work()
            if self.on_gpu:
                torch.cuda.synchronize(self.encoder.device)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds), result

    def race(self, works: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
        """Each one's median seconds, from interleaved rounds so that drift touches all alike."""
        laps = [[self.timed(work)[0] for work in works.values()] for _ in range(rounds)]
        return dict(zip(works, map(statistics.median, zip(*laps, strict=True)), strict=True))

    def another_encoder(self, precision: Precision | None = None) -> Encoder:
        device = self.encoder.device
        return Encoder(self.model, device=device, precision=precision or self.encoder.precision)

    def module(self, *arguments: object, rounds: int = 1) -> float:
        """Seconds for `python -m ...` in a new process, start-up included."""
        command = [sys.executable, "-m", *map(str, arguments)]
        return self.timed(
            lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), rounds
        )[0]

    def command_with_memory(self, *arguments: object) -> tuple[float, float]:
        """Seconds and peak resident megabytes of a `prefer-fast` command."""
        command = [sys.executable, "-c", _PEAK_MEMORY, sys.executable, "-m", "prefer_fast"]
        seconds, peak = self.timed(
            lambda: subprocess.check_output([*command, *map(str, arguments)])
        )
        return seconds, int(peak) * (1 if os.uname().sysname == "Darwin" else 1024) / 1e6

    def label_file(self, labels: list[str]) -> Path:
        path = self.scratch / "labels.txt"
        path.write_text("\n".join(labels), encoding="utf-8")
        return path
