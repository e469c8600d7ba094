"""The problems that `benchmarks.throughput` times."""

import math
import random
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

OPERATIONS = ("topk", "logits", "groups", "paper", "stable")
DTYPES = ("float16", "bfloat16", "float32")
# A tensor of the images' type; or packed: float16 under float32 images, int8, 10% of channels.
STORAGES = ("plain", "mixed", "int8", "sparse")
# The tensor API, or what a Classifier runs: its head, and its build's `summarise` and `select`.
ROUTES = ("tensor", "classifier")
CLASSES = (7, 345, 1_000, 21_841, 100_000, 1_000_000)
BATCHES = (1, 16, 256, 4_096)
CHANNELS = (512, 768, 1_024)
KS = (1, 5, 100)
MILLION = 1_000_000
DOMAINS = 30
SPARSE_SHARE = 0.1
CLASSES_A_GROUP = 100


@dataclass(frozen=True)
class Case:
    operation: str
    classes: int
    batch: int = 0
    channels: int = 512
    k: int = 5
    dtype: str = "float16"
    storage: str = "plain"
    route: str = "tensor"

    @property
    def selects(self) -> bool:
        return self.operation in ("paper", "stable")

    def __str__(self) -> str:
        words = [self.operation, f"C={self.classes}"]
        words += [] if self.selects else [f"B={self.batch}"]
        words += [f"F={self.channels}"]
        words += [f"k={self.k}"] if self.operation in ("topk", "groups") else []
        words += [] if self.storage == "mixed" else [self.dtype]
        words += [] if self.storage == "plain" else [self.storage]
        words += [] if self.route == "tensor" else ["build" if self.selects else "head"]
        return " ".join(words)


def _canonical(case: Case) -> Case:
    """Without the settings that its operation ignores, so that equal work compares equal."""
    if case.selects:
        return replace(case, batch=0, k=5, storage="plain")
    if case.storage == "mixed":
        case = replace(case, dtype="float16")
    if case.operation == "logits":
        case = replace(case, k=5)
    return case if case.operation == "topk" else replace(case, route="tensor")


# One case for each target and each route. No time limit drops these.
GPU_TARGET_CASES = (
    Case("paper", 21_841),
    Case("stable", 21_841),
    Case("topk", 100_000, 256),
    Case("topk", MILLION, 4_096),
    Case("topk", MILLION, 1),
    Case("topk", MILLION, 1, storage="int8"),
    Case("topk", MILLION, 1, storage="sparse"),
    Case("topk", 345, 256),
    Case("topk", 21_841, 4_096, 768, k=100),
    Case("logits", 21_841, 256),
    Case("groups", MILLION, 256),
    Case("topk", 100_000, 256, storage="mixed", route="classifier"),
    Case("stable", 21_841, dtype="float32", route="classifier"),
)


def default_slice(on_gpu: bool) -> list[Case]:
    """On a CPU each case has a target. On a GPU, `GPU_TARGET_CASES` come first."""
    if not on_gpu:
        batches = (1, 16, 256)
        small, large = product((7, 345), batches[:2], ROUTES), product((21_841, 500_000), batches)
        return [
            *(Case("topk", classes, batch, storage="mixed") for classes, batch in large),
            *(Case("topk", c, b, storage="mixed", route=route) for c, b, route in small),
            Case("topk", 5_000, 64, storage="mixed"),
            Case("topk", 100_000, 64, storage="int8"),
            Case("topk", 100_000, 4, storage="sparse"),
            Case("topk", 100_000, 32, storage="mixed", route="classifier"),
            *(Case("groups", MILLION, batch, storage="mixed") for batch in batches),
            Case("paper", 1_000, dtype="float32"),
            Case("stable", 1_000, dtype="float32"),
            Case("stable", 1_000, dtype="float32", route="classifier"),
        ]
    return [
        *GPU_TARGET_CASES,
        Case("topk", 100_000, 4_096),
        Case("topk", MILLION, 256),
        Case("topk", MILLION, 16),
        Case("groups", MILLION, 1),
        Case("topk", MILLION, 16, storage="int8"),
        Case("topk", MILLION, 16, storage="sparse"),
        Case("topk", 345, 1),
        Case("topk", 345, 256, storage="mixed", route="classifier"),
        Case("topk", MILLION, 1, storage="mixed", route="classifier"),
        Case("topk", MILLION, 256, storage="sparse", route="classifier"),
        Case("topk", 100_000, 256, 1_024, dtype="bfloat16"),
        Case("topk", 1_000, 256),
        Case("topk", 7, 16, k=1),
    ]


def grid(*axes: Any) -> list[Case]:
    """Every combination of one list of values for each field of `Case`."""
    return list(dict.fromkeys(_canonical(Case(*values)) for values in product(*axes)))


def odd_shapes(count: int, seed: int, on_gpu: bool) -> list[Case]:
    """Shapes that nobody tuned for, spread evenly over the orders of magnitude."""
    draw = random.Random(seed)

    def size(most: int) -> int:
        return round(math.exp(draw.uniform(0, math.log(most))))

    def case() -> Case:
        return Case(
            draw.choice(["topk", "topk", "logits"]),
            size(1_000_000 if on_gpu else 300_000),
            size(2_000 if on_gpu else 500),
            draw.choice([640, 1_152, 1_280, draw.randint(100, 1_300)]),
            size(100),
            draw.choice(DTYPES[:2]) if on_gpu else "float32",
            "plain" if on_gpu else draw.choice(STORAGES),
        )

    return [_canonical(case()) for _ in range(count)]
