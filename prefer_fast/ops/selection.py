"""Choose each class's channels from its embeddings across domains."""

from typing import Any, cast

import torch
from torch import Tensor

from prefer_fast.choices import Backend, Elbow, Method, Score
from prefer_fast.errors import PreferError
from prefer_fast.ops import torch_selection
from prefer_fast.ops.backends import kernels, resolve_backend
from prefer_fast.ops.custom_op import custom_op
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
    inputs = _checked_embeddings(class_embeddings, domain_embeddings, Rule("paper", score=score))
    return _channel_scores(*inputs, score, backend)[0]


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
    options = (method, rule.budget(text.shape[1]), elbow, score, backend)
    mask, weights, counts, *centre = _select_channels(text, domains, *options)
    return Selection(mask, weights, counts, centre[0] if centre else None)


def summarise(
    class_embeddings: Array,
    domain_embeddings: Array | None,
    rule: Rule,
    *,
    backend: Backend = "auto",
) -> Summary:
    """The first half of `select_channels`: it reads [C, D, F], so feed it classes in chunks."""
    text, domains = _checked_embeddings(class_embeddings, domain_embeddings, rule)
    summary, _, not_finite = _summarise(text, domains, rule, _engine(backend, text))
    _refuse(not_finite)
    return summary


def select(
    summary: Summary, rule: Rule, *, centre: Array | None = None, backend: Backend = "auto"
) -> Selection:
    """The second half of `select_channels`. A `centre` [F] replaces the mean of these classes."""
    embeddings = as_class_matrix("the summary's embeddings", summary.embeddings).float()
    evidence = summary.evidence
    if (evidence is not None) != rule.selects:
        raise PreferError(f"this summary was not made for the {rule.method} method")
    if evidence is not None:
        evidence = _fitting("the summary's evidence", evidence, "CF", embeddings)
    if centre is not None and rule.method != "stable":
        raise PreferError(f"a centre applies to the stable method only, not to {rule.method}")
    if centre is not None:
        centre = _fitting("centre", centre, "F", embeddings)
    elif rule.method == "stable":
        centre = embeddings.mean(0)
    checked = Summary(embeddings.contiguous(), evidence)
    return _select(checked, rule, centre, torch.float32, _engine(backend, embeddings))


def _fitting(name: str, value: Array, axes: str, embeddings: Tensor) -> Tensor:
    tensor, shape = as_floats(name, value, axes), embeddings.shape[-len(axes) :]
    if tensor.shape != shape:
        raise PreferError(f"{name} must have shape {list(shape)}; got {list(tensor.shape)}")
    check_device(name, tensor, "the embeddings", embeddings.device)
    return tensor.float().contiguous()


def _checked_embeddings(
    class_embeddings: Array, domain_embeddings: Array | None, rule: Rule
) -> tuple[Tensor, Tensor]:
    text = as_class_matrix("class_embeddings", class_embeddings).contiguous()
    rule.budget(text.shape[1])  # refuses too large a count before any work is done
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


def _engine(backend: str, like: Tensor) -> Any:
    """`prefer_kernels` or `torch_selection`, which offer the same selection functions."""
    return kernels() if resolve_backend(backend, like.device) == "triton" else torch_selection


def _refuse(not_finite: Tensor) -> None:
    """Selection's one wait for the GPU, which a CUDA graph cannot hold and so goes without."""
    if not (not_finite.is_cuda and torch.cuda.is_current_stream_capturing()) and not_finite:
        raise PreferError("the embeddings are not finite: they hold NaN or infinity")


def _summarise(
    text: Tensor, domains: Tensor, rule: Rule, engine: Any
) -> tuple[Summary, Tensor | None, Tensor]:
    """The summary, the centre if the method has one, and whether an input was not finite."""
    if rule.method == "zero-shot":
        return Summary(text.to(torch.float32, copy=True), None), None, ~all_finite(text)
    if rule.method == "paper":
        scores, not_finite = engine.scores(text, domains, rule.score)
        return Summary(text.to(torch.float32, copy=True), scores), None, not_finite
    (ensembles, errors, mean), not_finite = engine.ensemble(text, domains, rule.selects)
    return Summary(ensembles, errors), mean if rule.selects else None, not_finite


def _select(
    summary: Summary, rule: Rule, centre: Tensor | None, dtype: torch.dtype, engine: Any
) -> Selection:
    embeddings, evidence = summary
    classes, channels = embeddings.shape
    if evidence is None:
        counts = embeddings.new_full((classes,), channels, dtype=torch.int64)
        mask = torch.ones_like(embeddings, dtype=torch.bool)
        return Selection(mask, embeddings.to(dtype), counts, None)
    by_kneed = rule.elbow == "kneed"
    budget = torch_selection.kneed_counts(evidence) if by_kneed else rule.budget(channels)
    mask, weights, counts = engine.select(embeddings, evidence, centre, budget, dtype)
    return Selection(mask, weights, counts, centre)


@custom_op(lambda text, *_: [text.new_empty(text.shape, dtype=torch.float32)])
def _channel_scores(text: Tensor, domains: Tensor, score: str, backend: str) -> list[Tensor]:
    scores, not_finite = _engine(backend, text).scores(text, domains, score)
    _refuse(not_finite)
    return [scores]


def _empty_selection(text: Tensor, domains: Tensor, method: str, *_: object) -> list[Tensor]:
    mask = text.new_empty(text.shape, dtype=torch.bool)
    counts = text.new_empty(text.shape[0], dtype=torch.int64)
    centre = [text.new_empty(text.shape[1], dtype=torch.float32)] if method == "stable" else []
    return [mask, text.new_empty(text.shape), counts, *centre]


@custom_op(_empty_selection)
def _select_channels(
    text: Tensor,
    domains: Tensor,
    method: str,
    budget: int | None,
    elbow: str,
    score: str,
    backend: str,
) -> list[Tensor]:
    # An operator's signature can only say `str`.
    rule = Rule(cast(Method, method), budget, cast(Elbow, elbow), cast(Score, score))
    engine = _engine(backend, text)
    if method == "paper" and elbow == "chord":
        selection, not_finite = engine.select_by_scores(text, domains, score, budget)
    elif method == "stable" and budget is None:
        selection, not_finite = engine.select_by_errors(text, domains)
    else:
        summary, centre, not_finite = _summarise(text, domains, rule, engine)
        if elbow == "kneed":
            _refuse(not_finite)
        selection = _select(summary, rule, centre, text.dtype, engine)
    _refuse(not_finite)
    return [tensor for tensor in selection if tensor is not None]
