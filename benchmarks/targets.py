"""The speed targets, and whether a result meets them. Speed-ups are by wall clock."""

from typing import NamedTuple

from benchmarks.contenders import ONE_THREAD, OURS, PRODUCT, READ
from benchmarks.results import Result

# What is measured, its figure if the baseline ran, and the least that it should be.
Target = tuple[str, float | None, float]


class Verdict(NamedTuple):
    target: str
    figure: float
    least: float

    @property
    def met(self) -> bool:
        return self.figure >= self.least


def verdicts(result: Result) -> list[Verdict]:
    targets = _on_gpu(result) if result.graph else _on_cpu(result)
    return [Verdict(name, figure, least) for name, figure, least in targets if figure is not None]


def _on_cpu(result: Result) -> list[Target]:
    case, speedup = result.case, result.speedup
    if ONE_THREAD in result.wall:
        return [("of one thread's speed", speedup(ONE_THREAD), 1 / 1.3)]
    if case.selects:
        targets: list[Target] = [("over compiled", speedup("compiled"), 2)]
        reads = ("of the speed of one read", speedup(READ), 1 / 2)
        return [*targets, reads] if case.operation == "stable" else targets
    if case.operation == "groups":
        return [("over index_add", speedup("eager"), 4)]
    if case.classes < 345 and "eager" in result.wall:
        lead = result.wall["eager"].median - result.wall[OURS].median
        return [("µs ahead of eager", lead * 1e6, -10)]
    if case.classes < 20_000 or case.storage == "plain":
        return [("over eager", speedup("eager"), 1)]
    if case.storage != "mixed":
        held = result.held_over_packed
        share = ("of the memory held is the packed weights", held and 1 / held, 1 / 1.2)
        return [("over the best baseline", speedup(), 1), share]
    targets = [("over the best baseline", speedup(), 2)]
    if case.batch >= 16:
        targets.append(("over faiss", speedup("faiss_flat", "faiss_fp16", "faiss_split"), 5))
    return targets


def _on_gpu(result: Result) -> list[Target]:
    case, speedup = result.case, result.speedup
    bandwidth = ("share of copy bandwidth", result.copy_seconds / result.device_seconds)
    top_five = case.operation == "topk" and case.k == 5
    targets: list[Target]
    if case.operation == "paper" and case.classes >= 21_841:
        targets = [("over compiled", speedup("compiled"), 2), ("over eager", speedup("eager"), 5)]
        targets.append((*bandwidth, 0.7))
    elif case.operation == "stable" and case.classes >= 21_841:
        targets = [(*bandwidth, 0.8)]
    elif case.operation == "groups":
        targets = [("over index_add", speedup("eager"), 2)]
    elif top_five and case.batch >= 256 and case.classes >= 100_000:
        targets = [
            ("over eager and compiled", speedup("eager", "compiled"), 3),
            ("over flash_knn", speedup("flash_knn"), 2),
            ("of the bare product's speed", speedup(PRODUCT), 1 / 1.3),
        ]
    elif top_five and case.batch <= 16 and case.classes == 1_000_000:
        shrunk = case.storage in ("int8", "sparse")
        targets = [("over the best baseline", speedup(), 2) if shrunk else (*bandwidth, 0.85)]
    elif top_five and case.batch <= 256 and case.classes == 345:
        targets = [("over eager", speedup("eager"), 2)]
    else:
        targets = [("over the best baseline", speedup(), 0.95)]
    peak = result.peak_bytes[OURS]
    if peak and case.operation == "topk" and case.classes >= 100_000:
        targets.append(("times smaller than [B, C]", 2 * case.batch * case.classes / peak, 8))
    return targets
