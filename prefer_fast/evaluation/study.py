"""Run the chosen analyses on each data set."""

from collections.abc import Sequence
from functools import lru_cache

from prefer_fast import ops
from prefer_fast.choices import DEFAULT_MODEL
from prefer_fast.encoders import Encoder
from prefer_fast.encoders.class_prompts import ClassPrompts
from prefer_fast.evaluation.analyses import ANALYSES, variants
from prefer_fast.evaluation.datasets import Dataset
from prefer_fast.evaluation.evaluator import Evaluator
from prefer_fast.evaluation.findings import Findings, Record
from prefer_fast.evaluation.settings import Settings
from prefer_fast.prompts.templates import DEFAULT_DOMAINS, template_bank
from prefer_fast.runtime.devices import resolve_device


def evaluate(datasets: Sequence[Dataset], settings: Settings | None = None) -> Findings:
    """Every analysis in `settings` on every data set, each with its own model unless one is set."""
    settings = settings or Settings()
    ops.resolve_backend(settings.backend, resolve_device(settings.device))
    rules = [variant.rule for variant in variants(settings)]
    templates, usual_prompts = settings.templates, None
    if "figure3" in settings.analyses and templates is None and settings.prompts is None:
        templates, usual_prompts = template_bank(), DEFAULT_DOMAINS
    described = [
        ClassPrompts(d.labelling.vocabulary, templates, settings.prompts) for d in datasets
    ]

    @lru_cache(maxsize=1)
    def load(model: str) -> Encoder:
        encoder = Encoder(model, device=settings.device, precision=settings.precision)
        for rule in rules:
            rule.budget(encoder.identity.channels)
        return encoder

    findings = Findings()
    for dataset, class_prompts in zip(datasets, described, strict=True):
        encoder = load(settings.model or dataset.model or DEFAULT_MODEL)
        evaluator = Evaluator(dataset, class_prompts, encoder, settings, usual_prompts)
        subject = _subject(evaluator, findings)
        findings.datasets.append(subject | _description(evaluator))
        for analysis in settings.analyses:
            records = ANALYSES[analysis](evaluator)
            findings.results += [{"analysis": analysis} | subject | record for record in records]
    return findings


def _subject(evaluator: Evaluator, findings: Findings) -> Record:
    """The data set's name, numbered if this model has already met another of that name."""
    model = str(evaluator.encoder.identity)
    taken = {earlier["data"] for earlier in findings.datasets if earlier["model"] == model}
    name, number = evaluator.dataset.name, 1
    while name in taken:
        number += 1
        name = f"{evaluator.dataset.name} ({number})"
    return {"data": name, "model": model}


def _description(evaluator: Evaluator) -> Record:
    return {
        "path": str(evaluator.dataset.path),
        "images": len(evaluator.images),
        "failed": evaluator.dataset.failed,
        "classes": len(evaluator.dataset.labelling.vocabulary),
        "domains": list(evaluator.domains),
        "notes": evaluator.notes,
    }
