"""What `Classifier.adapt` gains. Each domain is adapted to on its own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefer_fast.classifier.adapting import UNKNOWN, Adapter
from prefer_fast.classifier.examples import FEWEST_PICTURES
from prefer_fast.errors import PreferError
from prefer_fast.evaluation.evaluator import Evaluator, Variant
from prefer_fast.evaluation.findings import Record, group_by
from prefer_fast.runtime.progress import progress_bar

_RAREST_SHARE = 0.02
_PROBE_DECAYS = (1, 0.1, 0.01, 0.001, 0.0001)


class Trial(NamedTuple):
    """Rows of the evaluator's images."""

    given: np.ndarray
    scored: np.ndarray
    labelled: bool = False


# From one domain's rows and their labels, a random trial, or None if there are too few images.
Draw = Callable[[np.ndarray, np.ndarray, np.random.Generator], Trial | None]


def _few_classes(
    count: int, rows: np.ndarray, labels: np.ndarray, random: np.random.Generator
) -> Trial:
    chosen = rows[np.isin(labels, random.permutation(np.unique(labels))[:count])]
    return Trial(chosen, chosen)


def _unequal_classes(rows: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Trial:
    classes, own = np.unique(labels, return_inverse=True)
    shares = random.permutation(np.geomspace(1, _RAREST_SHARE, len(classes)))
    chosen = rows[random.random(len(rows)) < shares[own]]
    return Trial(chosen, chosen)


def _absent_classes(rows: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Trial:
    present = np.isin(labels, random.permutation(np.unique(labels))[::2])
    return Trial(rows[present], rows[~present])


def _examples(
    shots: int, rows: np.ndarray, labels: np.ndarray, random: np.random.Generator
) -> Trial | None:
    by_class = [random.permutation(rows[labels == label]) for label in np.unique(labels)]
    if len(by_class) < 2 or min(map(len, by_class)) <= shots:
        return None
    given = np.concatenate([own[:shots] for own in by_class])
    return Trial(given, np.setdiff1d(rows, given), labelled=True)


_DRAWN: dict[tuple[str, str], Draw] = {
    ("uneven", "one class"): partial(_few_classes, 1),
    ("uneven", "three classes"): partial(_few_classes, 3),
    ("uneven", "sizes from 50 to 1"): _unequal_classes,
    ("uneven", "the absent half of the classes"): _absent_classes,
    ("examples", "4 a class"): partial(_examples, 4),
    ("examples", "16 a class"): partial(_examples, 16),
}


def adaptation(evaluator: Evaluator) -> Iterator[Record]:
    adapter = Adapter(evaluator.build(Variant()), evaluator.settings.backend)
    outcomes: list[Record] = []
    with progress_bar("Adapting", len(evaluator.domains), evaluator.settings.progress) as advance:
        for domain, rows in evaluator.domains.items():
            for setting, trial in _trials(evaluator, rows):
                if (
                    trial
                    and len(trial.scored)
                    and (trial.labelled or len(trial.given) >= FEWEST_PICTURES)
                ):
                    scores = _scores(evaluator, adapter, trial)
                    outcomes.append({"setting": setting, "domain": domain, "scores": scores})
            advance(1)
    if not outcomes:
        raise PreferError(f"adapt needs a domain with at least {FEWEST_PICTURES} images")
    for (group, setting), trials in group_by(outcomes, "setting").items():
        for method in trials[0]["scores"]:
            domains = group_by(trials, "domain").values()
            means = [np.mean([trial["scores"][method] for trial in own]) for own in domains]
            changes = [trial["scores"][method] - trial["scores"]["unadapted"] for trial in trials]
            yield {
                "group": group,
                "setting": setting,
                "method": method,
                "top1": float(np.mean(means)),
                "worst_change": min(changes),
                "trials": len(trials),
            }


def _trials(
    evaluator: Evaluator, rows: np.ndarray
) -> Iterator[tuple[tuple[str, str], Trial | None]]:
    yield ("unlabelled", "the same images"), Trial(rows, rows)
    for given, scored in evaluator.halves(rows):
        yield ("unlabelled", "other images"), Trial(given, scored)
    labels, settings = evaluator.labels[rows].numpy(), evaluator.settings
    for setting, draw in _DRAWN.items():
        for seed in range(settings.seed, settings.seed + settings.draws):
            yield setting, draw(rows, labels, np.random.default_rng([seed, rows[0]]))


def _scores(evaluator: Evaluator, adapter: Adapter, trial: Trial) -> dict[str, float]:
    """Each method's top-1, in percent."""
    images, labels = evaluator.images[trial.given], evaluator.labels[trial.given]
    told = labels if trial.labelled else torch.full_like(labels, UNKNOWN)
    given = images.to(evaluator.encoder.device), told.to(evaluator.encoder.device)
    adapted = adapter.tuned(*given).fit(*given)
    scores = {
        method: 100 * float(evaluator.matches(contents, trial.scored).mean())
        for method, contents in (("unadapted", adapter.contents), ("adapted", adapted))
    }
    if trial.labelled:
        others, truth = evaluator.images[trial.scored], evaluator.labels[trial.scored]
        guesses = (logistic_probe(images, labels, others, decay) for decay in _PROBE_DECAYS)
        # Tuned on the scored images themselves, which flatters it.
        scores["logistic probe"] = max(100 * float((g == truth).double().mean()) for g in guesses)
    return scores


def logistic_probe(images: Tensor, labels: Tensor, others: Tensor, decay: float) -> Tensor:
    """The classes [M] of `others` [M, F], by an L2-regularised logistic regression on examples."""
    classes, own = labels.unique(return_inverse=True)
    mean = images.mean(0)
    weights = images.new_zeros(images.shape[1], len(classes)).requires_grad_()
    biases = images.new_zeros(len(classes)).requires_grad_()
    optimiser = torch.optim.LBFGS([weights, biases], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = (images - mean) @ weights + biases
        total = torch.nn.functional.cross_entropy(logits, own, reduction="sum")
        total = total + decay / 2 * weights.square().sum()
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return classes[((others - mean) @ weights + biases).argmax(1)]
