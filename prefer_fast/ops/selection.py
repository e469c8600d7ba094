"""Choose each class's channels from its embeddings across domains."""

import torch
from torch import Tensor

from prefer_fast.choices import Backend, Elbow, Method, Score
from prefer_fast.errors import PreferError
from prefer_fast.ops import torch_selection
from prefer_fast.ops.backends import resolve_backend
from prefer_fast.ops.inputs import Array, all_finite, as_class_matrix, as_floats, check_device
from prefer_fast.ops.rule import Rule, Selection, Summary


def channel_scores(
    class_embeddings: Array,
    domain_embeddings: Array,
    *,
    score: Score = "combined",
    backend: Backend = "auto",
) -> Tensor:
    """The paper's scores, float32 [C, F], from embeddings [C, F] and [C, D, F]."""
    rule = Rule("paper", score=score)
    scores = summarise(class_embeddings, domain_embeddings, rule, backend=backend).evidence
    assert scores is not None
    return scores


def select_channels(
    class_embeddings: Array,
    domain_embeddings: Array | None,
    method: Method = "stable",
    keep: int | float | None = None,
    *,
    elbow: Elbow = "chord",
    score: Score = "combined",
    backend: Backend = "auto",
) -> Selection:
    """Mask and weights, [C, F], from embeddings [C, F] and [C, D, F].

    The weights have the type of `class_embeddings`, and the mask is already folded into them.
    """
    rule = Rule(method, keep, elbow, score)
    text, domains = _checked_embeddings(class_embeddings, domain_embeddings, rule)
    summary = summarise(text, domains, rule, backend=backend)
    selection = select(summary, rule, backend=backend)
    return selection._replace(weights=selection.weights.to(text.dtype))


def summarise(
    class_embeddings: Array,
    domain_embeddings: Array | None,
    rule: Rule,
    *,
    backend: Backend = "auto",
) -> Summary:
    """The first half of `select_channels`: it reads [C, D, F], so feed it classes in chunks."""
    text, domains = _checked_embeddings(class_embeddings, domain_embeddings, rule)
    resolve_backend(backend, text.device)
    if rule.method == "zero-shot":
        summary, spoiled = Summary(text.to(torch.float32, copy=True), None), ~all_finite(text)
    else:
        summary, spoiled = torch_selection.summarise(text, domains, rule)
    if spoiled:
        raise PreferError("the embeddings are not finite: they hold NaN or infinity")
    return summary


def select(
    summary: Summary, rule: Rule, *, centre: Array | None = None, backend: Backend = "auto"
) -> Selection:
    """The second half of `select_channels`. A `centre` [F] replaces the mean of these classes."""
    embeddings, evidence = summary
    resolve_backend(backend, embeddings.device)
    classes, channels = embeddings.shape
    if evidence is None:
        mask = torch.ones_like(embeddings, dtype=torch.bool)
        return Selection(mask, embeddings, mask.sum(1), None)
    if rule.method == "stable":
        centre = embeddings.mean(0) if centre is None else as_floats("centre", centre, "F").float()
    counts = (
        torch_selection.kneed_counts(evidence) if rule.elbow == "kneed" else rule.budget(channels)
    )
    chosen = torch_selection.select(embeddings, evidence, centre, counts, torch.float32)
    return Selection(*chosen, centre)


def _checked_embeddings(
    class_embeddings: Array, domain_embeddings: Array | None, rule: Rule
) -> tuple[Tensor, Tensor]:
    text = as_class_matrix("class_embeddings", class_embeddings)
    rule.budget(text.shape[1])
    if domain_embeddings is None and rule.method == "zero-shot":
        return text, text[:, None]
    domains = as_floats("domain_embeddings", domain_embeddings, "CDF")
    classes, count, channels = domains.shape
    if (classes, channels) != text.shape:
        raise PreferError(
            f"domain_embeddings must have shape [{text.shape[0]}, D, {text.shape[1]}] to match "
            f"class_embeddings; got {list(domains.shape)}"
        )
    if count == 0 and rule.method != "zero-shot":
        raise PreferError("domain_embeddings must hold at least one domain")
    check_device("domain_embeddings", domains, "class_embeddings", text.device)
    return text, domains
