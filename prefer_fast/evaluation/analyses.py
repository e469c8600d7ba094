"""The analyses. Each turns one evaluator into flat records."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as nnf
from scipy.stats import sem
from torch import Tensor

from prefer_fast.choices import WeightType
from prefer_fast.classifier.examples import FEWEST_PICTURES
from prefer_fast.classifier.file_format import stored_weights
from prefer_fast.errors import PreferError
from prefer_fast.evaluation import statistics
from prefer_fast.evaluation.adaptation import adaptation
from prefer_fast.evaluation.benchmarks import reported
from prefer_fast.evaluation.evaluator import Evaluator, Variant, percent_kept
from prefer_fast.evaluation.findings import Record
from prefer_fast.evaluation.settings import Analysis, Settings
from prefer_fast.ops import Rule
from prefer_fast.runtime.progress import progress_bar

ZERO_SHOT, ENSEMBLE, STABLE = (
    Variant(Rule(method)) for method in ("zero-shot", "ensemble", "stable")
)
PROMPT_COUNTS = range(5, 51, 5)
CHANNEL_SHARES = (0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0)
MASK_SHARES = (0.5, 0.25, 0.1)
MASK_WEIGHTS: tuple[WeightType, ...] = ("float16", "int8")
SIMILARITY_BINS = np.linspace(-1, 1, 201)
_SAMPLED_PAIRS = 20_000


def variants(settings: Settings) -> list[Variant]:
    """Each chosen method, then each budget for those that select, in each type of weights."""
    rules = [Rule(method) for method in settings.methods]
    budgets = [Rule(rule.method, keep) for rule in rules if rule.selects for keep in settings.keeps]
    if settings.keeps and not budgets:
        raise PreferError("keep applies to the stable and paper methods, and neither was chosen")
    chosen = (Variant(rule, weights) for rule in rules + budgets for weights in settings.weights)
    return list(dict.fromkeys(chosen))


def _accuracy(evaluator: Evaluator, variant: Variant, domain: int | None = None) -> Record:
    """For one domain, or with None, the mean of them all."""
    part = slice(None) if domain is None else slice(domain, domain + 1)
    outcome = evaluator.run(variant)
    record: Record = {
        "method": str(variant),
        "domain": None if domain is None else list(evaluator.domains)[domain],
        "images": sum(map(len, outcome.top1[part])),
        "kept": outcome.kept,
    }
    estimates = {
        "top1": statistics.accuracy(outcome.top1[part]),
        "top5": statistics.accuracy(outcome.top5[part]),
    }
    if variant != ZERO_SHOT:
        estimates["gain"] = statistics.gain(outcome.top1[part], evaluator.run(ZERO_SHOT).top1[part])
    for name, estimate in estimates.items():
        record |= dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
    return record


def compare_methods(evaluator: Evaluator) -> Iterator[Record]:
    for variant in variants(evaluator.settings):
        for domain in (*range(len(evaluator.domains)), None):
            yield _accuracy(evaluator, variant, domain)


def _beside_reported(evaluator: Evaluator, table: str, rules: Sequence[Rule]) -> Iterator[Record]:
    for variant in (ZERO_SHOT, ENSEMBLE, STABLE, *map(Variant, rules)):
        yield {"source": "measured", **_accuracy(evaluator, variant)}
    for method, top1 in reported(
        table, evaluator.encoder.name, evaluator.dataset.benchmark
    ).items():
        yield {"source": "reported", "method": method, "top1": top1}


def table2(evaluator: Evaluator) -> Iterator[Record]:
    return _beside_reported(evaluator, "table2", [Rule("paper"), Rule("paper", elbow="kneed")])


def table3(evaluator: Evaluator) -> Iterator[Record]:
    """The ablations at the elbow, and at each budget, where the scores alone differ."""
    rules = [
        Rule("paper", keep, score=score)
        for keep in (None, *evaluator.settings.keeps)
        for score in ("similarity", "variance", "combined")
    ]
    return _beside_reported(evaluator, "table3", rules)


def figure3(evaluator: Evaluator) -> Iterator[Record]:
    """Accuracy over seeded draws of prompts. All methods get the same draws, so they pair."""
    settings = evaluator.settings
    counts = [count for count in PROMPT_COUNTS if count <= evaluator.fewest_prompts]
    if not counts:
        raise PreferError(
            f"figure3 needs {PROMPT_COUNTS[0]} prompts a class; one has {evaluator.fewest_prompts}"
        )
    seeds = range(settings.seed, settings.seed + settings.draws)
    chosen = [ENSEMBLE, *(Variant(Rule(m)) for m in settings.methods if Rule(m).selects)]
    zero_shot = statistics.accuracy(evaluator.run(ZERO_SHOT).top1).value
    yield {"method": str(ZERO_SHOT), "prompts": 0, "top1": zero_shot}
    with progress_bar("Drawing prompts", len(counts), settings.progress) as advance:
        for count in counts:
            scores = {}
            for variant in chosen:
                outcomes = (evaluator.run(variant, (count, seed)) for seed in seeds)
                top1 = np.array([statistics.accuracy(outcome.top1).value for outcome in outcomes])
                scores[variant] = top1
                yield {
                    "method": str(variant),
                    "prompts": count,
                    "top1": float(top1.mean()),
                    "standard_error": float(sem(top1)),
                    "p_zero_shot": statistics.wilcoxon(top1, zero_shot),
                    "p_ensemble": statistics.wilcoxon(top1, scores[ENSEMBLE]),
                    "draws": top1.tolist(),
                }
            advance(1)


def figure4(evaluator: Evaluator) -> Iterator[Record]:
    """Cosines within the channels that a class keeps; zero-shot is the paper's "before"."""
    labels = evaluator.labels
    generator = torch.Generator().manual_seed(evaluator.settings.seed)
    rows = torch.randperm(len(labels), generator=generator)[:_SAMPLED_PAIRS]
    own, images = labels[rows], evaluator.images[rows]
    classes = len(evaluator.dataset.labelling.vocabulary)
    other = (own + torch.randint(1, classes, own.shape, generator=generator)) % classes
    partners = torch.randint(len(labels), own.shape, generator=generator)
    differ = labels[partners] != own
    for rule in dict.fromkeys(
        variant.rule for variant in [ZERO_SHOT, *variants(evaluator.settings)]
    ):
        selection = evaluator.select(rule)
        centre = 0 if selection.centre is None else selection.centre
        texts, kept = (selection.weights + centre).cpu(), selection.mask.cpu()
        samples = {
            "matched": _cosines(images, texts[own], kept[own]),
            "unmatched": _cosines(images, texts[other], kept[other]),
            "inter-class": _cosines(images, evaluator.images[partners], kept[own])[differ.numpy()],
        }
        separation = statistics.separation(samples["matched"], samples["unmatched"])
        for pairs, cosines in samples.items():
            if len(cosines):
                yield {
                    "method": str(Variant(rule)),
                    "pairs": pairs,
                    "mean": float(cosines.mean()),
                    "deviation": float(cosines.std()),
                    "separation": separation,
                    "histogram": np.histogram(cosines, SIMILARITY_BINS)[0].tolist(),
                }


def _cosines(first: Tensor, second: Tensor, kept: Tensor) -> np.ndarray:
    """[N] from three of [N, F]."""
    return nnf.cosine_similarity(first * kept, second * kept).clamp(-1, 1).numpy()


def channels(evaluator: Evaluator) -> Iterator[Record]:
    """Accuracy at each budget, and at what each method keeps when left to itself."""
    for variant in (ZERO_SHOT, ENSEMBLE):
        yield _accuracy(evaluator, variant) | {"budget": None}
    for method in (method for method in evaluator.settings.methods if Rule(method).selects):
        for share in (None, *CHANNEL_SHARES):
            record = _accuracy(evaluator, Variant(Rule(method, share)))
            yield record | {"method": method, "budget": share and 100 * share}


def masks(evaluator: Evaluator) -> Iterator[Record]:
    """Accuracy and size with masks, int8 and both, without calibration and with it."""
    yield _sized(evaluator, ZERO_SHOT)
    budgets = [Rule(keep=keep) for keep in evaluator.settings.keeps or MASK_SHARES]
    for weights in MASK_WEIGHTS:
        for rule in (ENSEMBLE.rule, STABLE.rule, *budgets):
            yield _sized(evaluator, Variant(rule, weights))
        if len(evaluator.images) >= 2 * FEWEST_PICTURES:
            for calibration in ("held out", "scored"):
                yield from (_sized(evaluator, Variant(r, weights), calibration) for r in budgets)


def _sized(evaluator: Evaluator, variant: Variant, calibration: str | None = None) -> Record:
    """Calibration takes the very images that are `scored`, or else the half that is `held out`."""
    rows = np.arange(len(evaluator.images))
    hits = np.zeros(len(rows), bool)
    for given, scored in evaluator.halves(rows) if calibration == "held out" else [(rows, rows)]:
        contents = evaluator.build(variant, calibration=given if calibration else None)
        hits[scored] = evaluator.matches(contents, scored)[:, 0]
    classes = len(contents.vocabulary)
    return {
        "method": str(variant),
        "weights": variant.weights,
        "calibration": calibration,
        "top1": statistics.accuracy([hits[domain] for domain in evaluator.domains.values()]).value,
        "kept": percent_kept(contents),
        "file_bytes": sum(part.nbytes for part in stored_weights(contents).values()) / classes,
        "memory_bytes": contents.weights.nbytes / classes,
    }


ANALYSES: dict[Analysis, Callable[[Evaluator], Iterator[Record]]] = {
    "methods": compare_methods,
    "table2": table2,
    "table3": table3,
    "figure3": figure3,
    "figure4": figure4,
    "channels": channels,
    "masks": masks,
    "adapt": adaptation,
}
