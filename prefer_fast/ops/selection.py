"""Choose each class's channels from its embeddings across domains."""

from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from prefer_fast.choices import Backend, Elbow, Method, Score
from prefer_fast.errors import PreferError
from prefer_fast.ops.backends import Kernels, kernels_for
from prefer_fast.ops.chunks import row_chunks
from prefer_fast.ops.custom_op import custom_op
from prefer_fast.ops.inputs import Array, all_finite, as_class_matrix, as_floats, check_device
from prefer_fast.ops.refitting import Refit, class_covariance, image_spread
from prefer_fast.ops.rule import Rule, Selection, Summary


def channel_scores(
    class_embeddings: Array,
    domain_embeddings: Array,
    *,
    score: Score = "combined",
    backend: Backend = "auto",
) -> Tensor:
    """The paper's scores, float32 [C, F]. The arguments are as for `select_channels`."""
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
    calibration: Array | None = None,
    projection: Array | None = None,
    backend: Backend = "auto",
) -> Selection:
    """Each class's mask, and its weights [C, F] with that mask folded in.

    Args:
        class_embeddings: Unit embeddings [C, F] of the plain prompts. The weights get their type.
        domain_embeddings: Those of each class in D domains, [C, D, F]; `zero-shot` takes None.
        method: `stable`, the `paper`'s recipe, or `ensemble` or `zero-shot` with no mask.
        keep: Channels for each class, as a count (int) or a share (float).
        elbow: How `paper` finds its cut.
        score: Which terms `paper`'s score has.
        calibration: Unlabelled image embeddings [N, F]. With these or a `projection`, `stable`
            refits the kept weights, so that they stand in for the dropped ones.
        projection: The image tower's last linear map [width, F], as `Encoder.image_projection`.
        backend: `auto` is Triton on a GPU, Numba on an x86 CPU, and otherwise PyTorch.
    """
    rule = Rule(method, keep, elbow, score)
    text, domains = _checked_embeddings(class_embeddings, domain_embeddings, rule)
    options = (method, rule.budget(text.shape[1]), elbow, score, backend)
    hints = (
        _checked_hint("calibration", calibration, rule, text.shape[1]),
        _checked_hint("projection", projection, rule, text.shape[1]),
    )
    mask, weights, counts, *centre = _select_channels(text, domains, *options, *hints)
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
    summary, _, not_finite = _summarise(text, domains, rule, kernels_for(backend, text.device))
    _refuse(not_finite)
    return summary


def select(
    summary: Summary,
    rule: Rule,
    *,
    centre: Array | None = None,
    refit: Refit | None = None,
    backend: Backend = "auto",
) -> Selection:
    """The second half of `select_channels`. A `centre` [F] replaces the mean of these classes.

    With a `refit`, made once for all chunks, the kept weights stand in for the dropped ones.
    """
    embeddings = as_class_matrix("the summary's embeddings", summary.embeddings).float()
    evidence = summary.evidence
    if (evidence is not None) != rule.selects:
        raise PreferError(f"this summary was not made for the {rule.method} method")
    if evidence is not None:
        evidence = _fitting("the summary's evidence", evidence, "CF", embeddings)
    if refit is not None:
        rule.check_stable("a refit")
        refit.check_fits(embeddings)
    if centre is not None:
        rule.check_stable("a centre")
        centre = _fitting("centre", centre, "F", embeddings)
    elif rule.method == "stable":
        centre = embeddings.mean(0)
    checked = Summary(embeddings.contiguous(), evidence)
    return _select(
        checked, rule, centre, torch.float32, kernels_for(backend, embeddings.device), refit
    )


def prune(
    weights: Tensor, counts: Tensor, refit: Refit, thorough: bool, backend: Backend
) -> Tensor:
    """Any float32 weights [C, F], cut down to int64 `counts` [C] channels a class and refitted."""
    return _prune(weights, counts, refit, kernels_for(backend, weights.device), thorough)[1]


def _checked_hint(name: str, value: Array | None, rule: Rule, channels: int) -> Tensor | None:
    if value is None:
        return None
    rule.check_stable(name)
    rows = as_floats(name, value, "NF")
    if rows.shape[1] != channels:
        raise PreferError(f"{name} has {rows.shape[1]} channels but the classes have {channels}")
    return rows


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


def _refuse(not_finite: Tensor) -> None:
    """Selection's one wait for the GPU, which a CUDA graph cannot hold and so goes without."""
    if not (not_finite.is_cuda and torch.cuda.is_current_stream_capturing()) and not_finite:
        raise PreferError("the embeddings are not finite: they hold NaN or infinity")


def _summarise(
    text: Tensor, domains: Tensor, rule: Rule, kernels: Kernels
) -> tuple[Summary, Tensor | None, Tensor]:
    """The summary, the centre if the method has one, and whether an input was not finite."""
    if rule.method == "zero-shot":
        return Summary(text.to(torch.float32, copy=True), None), None, ~all_finite(text)
    if rule.method == "paper":
        scores, not_finite = kernels.scores(text, domains, rule.score)
        return Summary(text.to(torch.float32, copy=True), scores), None, not_finite
    (ensembles, errors, mean), not_finite = kernels.ensemble(text, domains, rule.selects)
    return Summary(ensembles, errors), mean if rule.selects else None, not_finite


def _select(
    summary: Summary,
    rule: Rule,
    centre: Tensor | None,
    dtype: torch.dtype,
    kernels: Kernels,
    refit: Refit | None,
) -> Selection:
    embeddings, evidence = summary
    classes, channels = embeddings.shape
    if evidence is None:
        counts = embeddings.new_full((classes,), channels, dtype=torch.int64)
        mask = torch.ones_like(embeddings, dtype=torch.bool)
        return Selection(mask, embeddings.to(dtype), counts, None)
    by_kneed = rule.elbow == "kneed"
    budget = _kneed_counts(evidence) if by_kneed else rule.budget(channels)
    mask, weights, counts = kernels.select(embeddings, evidence, centre, budget, dtype)
    if refit is not None and centre is not None and rule.budget(channels) != channels:
        mask, weights = _prune(embeddings - centre, counts, refit, kernels, budget is not None)
    return Selection(mask, weights.to(dtype), counts, centre)


def _kneed_counts(scores: Tensor) -> Tensor:
    """Each class's first knee, [C], by the kneed package; every channel where it finds none."""
    from kneed import KneeLocator

    channels = scores.shape[1]
    positions = np.arange(1, channels + 1)

    def count(row: Tensor) -> int:
        curve = np.sort(row.numpy())[::-1]
        if curve[0] == curve[-1]:  # kneed would divide by zero
            return channels
        knee = KneeLocator(positions, curve, curve="convex", direction="decreasing").knee
        return channels if knee is None else int(knee)

    return torch.tensor([count(row) for row in scores.cpu()], device=scores.device)


def _prune(
    weights: Tensor, counts: Tensor, refit: Refit, kernels: Kernels, thorough: bool
) -> tuple[Tensor, Tensor]:
    origin = weights.new_zeros(weights.shape[1])

    def keep_best(budgets: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.select(free, free, origin, budgets, torch.float32)[:2]

    mask = weights.new_empty(weights.shape, dtype=torch.bool)
    refitted = weights.new_empty(weights.shape)
    for rows in row_chunks(len(weights), 2 * weights.shape[1], weights.device):
        pruner = partial(keep_best, counts[rows])
        mask[rows], refitted[rows] = refit.solve(weights[rows], pruner, thorough)
    return mask & (counts > 0)[:, None], refitted  # to the kernel, a count of 0 means no budget


@custom_op(lambda text, *_: [text.new_empty(text.shape, dtype=torch.float32)])
def _channel_scores(text: Tensor, domains: Tensor, score: str, backend: str) -> list[Tensor]:
    scores, not_finite = kernels_for(backend, text.device).scores(text, domains, cast(Score, score))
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
    calibration: Tensor | None = None,
    projection: Tensor | None = None,
) -> list[Tensor]:
    # An operator's signature can only say `str`.
    rule = Rule(cast(Method, method), budget, cast(Elbow, elbow), cast(Score, score))
    kernels, refits = (
        kernels_for(backend, text.device),
        calibration is not None or projection is not None,
    )
    selection: tuple[Tensor | None, ...]
    if method == "paper" and elbow == "chord":
        selection, not_finite = kernels.select_by_scores(text, domains, rule.score, budget)
    elif method == "stable" and budget is None and not refits:
        selection, not_finite = kernels.select_by_errors(text, domains)
    else:
        summary, centre, not_finite = _summarise(text, domains, rule, kernels)
        if elbow == "kneed" or refits:
            _refuse(not_finite)
        spread = projection
        if calibration is not None and centre is not None:
            classes = class_covariance(summary.embeddings, centre)
            spread = image_spread(calibration, classes, projection)
        refit = None if spread is None else Refit(spread, text.device)
        selection = _select(summary, rule, centre, text.dtype, kernels, refit)
    _refuse(not_finite)
    return [tensor for tensor in selection if tensor is not None]
