"""Time selection and top-k beside eager PyTorch, torch.compile, cuBLAS and faiss.

Without options it runs a default slice. Naming any axis runs every combination instead.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import cases, report, timing, tune
from benchmarks.contenders import BASELINES, DEVICE_BASELINES, ONE_THREAD, WrongAnswer
from benchmarks.inputs import RealInputs
from benchmarks.results import Result, measure

# For each field of a case: its flag, its value when another flag is given, and its --full values.
AXES = {
    "operations": (["topk"], cases.OPERATIONS),
    "classes": ([100_000], cases.CLASSES),
    "batches": ([256], cases.BATCHES),
    "channels": ([512], cases.CHANNELS),
    "k": ([5], cases.KS),
    "dtypes": (["float16"], cases.DTYPES[:2]),
    "storages": (["plain"], cases.STORAGES[:1]),
    "routes": (["tensor"], cases.ROUTES[:1]),
}
NAMED_VALUES = {
    "operations": cases.OPERATIONS,
    "dtypes": cases.DTYPES,
    "storages": cases.STORAGES,
    "routes": cases.ROUTES,
}
# On a GPU only a target's case starts after this, so that a slow compiler holds nothing up.
DEFAULT_SLICE_SECONDS = 240


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.throughput", description=__doc__)
    for axis in AXES:
        if axis in NAMED_VALUES:
            parser.add_argument(f"--{axis}", nargs="+", choices=NAMED_VALUES[axis])
        else:
            parser.add_argument(f"--{axis}", nargs="+", type=positive, metavar="N")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--full", action="store_true", help="all values of each axis not named")
    mode.add_argument("--odd", type=positive, metavar="N", help="N random shapes, from --seed")
    mode.add_argument("--tune", action="store_true", help="time rival tiles, and sparse over dense")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--threads", type=positive, help="for PyTorch on the CPU")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES)
    parser.add_argument(
        "--busy", action="store_true", help="leave one core free, and race our own single thread"
    )
    parser.add_argument(
        "--real",
        nargs=2,
        type=Path,
        metavar=("CLASSIFIER", "NPZ"),
        help="score a classifier's weights and the `embeddings` of an .npz, instead of random ones",
    )
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    return parser.parse_args(arguments)


def chosen_cases(options: argparse.Namespace, on_gpu: bool) -> list[cases.Case] | None:
    """None for the default slice."""
    if options.odd:
        return cases.odd_shapes(options.odd, options.seed, on_gpu)
    if not options.full and not any(getattr(options, axis) for axis in AXES):
        return None
    return cases.grid(
        *(
            getattr(options, axis) or (everything if options.full else usual)
            for axis, (usual, everything) in AXES.items()
        )
    )


def run_tuning(options: argparse.Namespace, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    for classes in options.classes or [1_000_000 if on_gpu else 50_000]:
        for sweep in (tune.tile_timings, tune.crossover) if on_gpu else (tune.crossover,):
            for line in sweep(device, classes, options.rounds):
                print(line, flush=True)


def run_cases(options: argparse.Namespace, device: torch.device) -> int:
    started, on_gpu = time.monotonic(), device.type == "cuda"
    chosen, machine = chosen_cases(options, on_gpu), report.describe_machine(device)
    options.output.mkdir(parents=True, exist_ok=True)
    real = RealInputs.read(*options.real) if options.real else None
    baselines = options.baselines
    if baselines is None:
        usual = [name for name in DEVICE_BASELINES[device.type] if name != ONE_THREAD]
        baselines = ["eager", ONE_THREAD] if options.busy else usual
    print(report.heading(machine, baselines))
    results: list[Result] = []
    wrong = 0
    for case in chosen or cases.default_slice(on_gpu):
        case = replace(case, channels=real.images.shape[1]) if real else case
        optional = on_gpu and chosen is None and case not in cases.GPU_TARGET_CASES
        if optional and time.monotonic() - started > DEFAULT_SLICE_SECONDS:
            print(f"{case}: not run, as the default slice is out of time")
            continue
        try:
            with timing.busy_cores() if options.busy else nullcontext():
                results.append(measure(case, device, options.rounds, baselines, real))
        except torch.OutOfMemoryError:
            print(f"{case}: not run, as it does not fit in memory")
        except WrongAnswer as error:
            print(error, file=sys.stderr)
            wrong += 1
        else:
            print(report.table_rows(results[-1], baselines), flush=True)
            report.write_json(options.output / "throughput.json", machine, results)
            report.write_plot(options.output / "throughput.svg", machine, results)
    print(report.target_summary(results))
    if results:
        print(f"Wrote throughput.json and throughput.svg in {options.output}")
    return 1 if wrong else 0


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.threads:
        torch.set_num_threads(options.threads)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cpu":
        print("No GPU: this times the CPU, and not the Triton kernels.")
    if options.tune:
        run_tuning(options, device)
        return 0
    return run_cases(options, device)


if __name__ == "__main__":
    sys.exit(main())
