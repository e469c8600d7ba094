"""Selection against the method's definition in float64 NumPy, on every back end."""

import numpy as np
import pytest
import torch

from prefer_fast.ops import (
    Rule,
    Summary,
    channel_scores,
    chunks,
    select,
    select_channels,
    summarise,
)
from tests.ops.support import DEVICE, FLOATS, assert_close, prompts, unit

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SHAPES = [(1, 1, 1), (2, 2, 3), (3, 30, 512), (2, 9, 77), (2, 1, 640), (2, 10, 1152), (2, 4, 2100)]


def exact_moments(text, domains):
    text, domains = text.double().cpu().numpy(), domains.double().cpu().numpy()
    spread = domains.var(1, ddof=1) if domains.shape[1] > 1 else np.zeros_like(text)
    return text, domains.sum(1), spread


def on_device(array):
    return torch.from_numpy(array).to(DEVICE)


def assert_keeps_the_best(selection, merit):
    """No dropped channel is clearly better than a kept one."""
    assert torch.equal(selection.mask.sum(1), selection.counts)
    worst_kept = merit.where(selection.mask, torch.inf).amin(1)
    best_dropped = merit.where(~selection.mask, -torch.inf).amax(1)
    assert (worst_kept >= best_dropped - 1e-6).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_scores_match_float64(backend, shape, dtype):
    inputs = prompts(*shape, dtype)
    text, total, spread = exact_moments(*inputs)
    terms = {"similarity": text * total, "variance": np.exp(-spread)}
    terms["combined"] = terms["similarity"] * terms["variance"]
    for score, expected in terms.items():
        scores = channel_scores(*inputs, score=score, backend=backend)
        assert scores.dtype == torch.float32
        assert_close(scores, on_device(expected), 1e-6)


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_paper_cuts_where_the_curve_is_farthest_below_its_chord(backend, shape):
    inputs = prompts(*shape, torch.float16)
    text, total, spread = exact_moments(*inputs)
    scores = text * total * np.exp(-spread)
    selection = select_channels(*inputs, "paper", backend=backend)
    for row, count in zip(scores, selection.counts.tolist(), strict=True):
        curve = np.sort(row)[::-1]
        gaps = np.linspace(curve[0], curve[-1], len(curve)) - curve
        assert gaps[count - 1] >= gaps.max() - 1e-7
    assert_keeps_the_best(selection, on_device(scores))
    assert torch.equal(selection.weights, inputs[0] * selection.mask)
    assert selection.centre is None


def test_both_elbows_agree_with_kneed(backend):
    kneed = pytest.importorskip("kneed")
    inputs = prompts(6, 5, 200)
    curves = channel_scores(*inputs, backend=backend).sort(descending=True).values.cpu().numpy()
    locators = [
        kneed.KneeLocator(range(1, 201), curve, curve="convex", direction="decreasing")
        for curve in curves
    ]
    chord = select_channels(*inputs, "paper", backend=backend).counts
    first = select_channels(*inputs, "paper", elbow="kneed", backend=backend).counts
    assert chord.tolist() == [locator.y_difference.argmax() + 1 for locator in locators]
    assert first.tolist() == [locator.knee for locator in locators]
    assert not torch.equal(chord, first)


@pytest.mark.parametrize(
    ("scores", "rule", "kept"),
    [
        ([2, 2, 2, 2, 2], Rule("paper"), [1, 1, 1, 1, 1]),
        ([0, 1, 2, 3, 4], Rule("paper"), [0, 0, 0, 0, 1]),
        ([1, 9, 1, 1, 0], Rule("paper"), [1, 1, 0, 0, 0]),
        ([8, 4, 2, 1, 0], Rule("paper"), [1, 1, 0, 0, 0]),
        ([-0.0, 0.0, -1, 0.0, 3], Rule("paper", keep=3), [1, 1, 0, 0, 1]),
        ([2, 2, 2, 2, 2], Rule("paper", elbow="kneed"), [1, 1, 1, 1, 1]),
        ([0, 1, 2, 3, 4], Rule("paper", elbow="kneed"), [1, 1, 1, 1, 1]),
    ],
    ids=["flat", "straight", "tied", "two elbows", "zeros", "flat by kneed", "no knee"],
)
def test_degenerate_curves(backend, scores, rule, kept):
    if rule.elbow == "kneed":
        pytest.importorskip("kneed")
    evidence = torch.tensor([scores], dtype=torch.float32, device=DEVICE)
    selection = select(Summary(torch.ones_like(evidence), evidence), rule, backend=backend)
    assert selection.mask[0].tolist() == [bool(flag) for flag in kept]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_stable_keeps_what_exceeds_its_standard_error(backend, shape, dtype):
    inputs = prompts(*shape, dtype)
    text, total, spread = exact_moments(*inputs)
    ensembles = (text + total) / np.linalg.norm(text + total, axis=1, keepdims=True)
    signal = on_device(ensembles - ensembles.mean(0))
    ceiling = 0.2 * signal.square().mean(1, keepdim=True).sqrt()
    margin = signal.abs() - on_device(np.sqrt(spread / shape[1])).minimum(ceiling)
    selection = select_channels(*inputs, backend=backend)
    assert ((selection.mask == (margin > 0)) | (margin.abs() < 1e-6)).all()
    assert torch.equal(selection.counts, selection.mask.sum(1))
    assert selection.weights.dtype == dtype
    assert_close(selection.weights, signal * selection.mask, 1e-6 + torch.finfo(dtype).eps / 2)
    assert_close(selection.centre, on_device(ensembles.mean(0)), 1e-6)


def test_look_alike_classes_keep_most_channels(backend):
    text = torch.nn.functional.normalize(unit(200) + unit(4, 200, seed=1) / 50)
    domains = text[:, None] + unit(30, 200, seed=2)  # the domains move every class alike
    assert select_channels(text, domains, backend=backend).counts.min() > 150


def test_a_lone_class_is_its_own_centre(backend):
    selection = select_channels(*prompts(1, 1, 40), backend=backend)
    assert selection.counts.tolist() == [0]
    assert not selection.weights.any()


def test_a_large_mean_does_not_swamp_a_small_spread(backend):
    text, domains = unit(2, 16), 1000 + unit(2, 30, 16) / 10
    errors = summarise(text, domains, Rule(), backend=backend).evidence
    tolerance = 1e-5 if backend == "torch" and errors.is_cuda else 1e-6  # CUDA's `var` is coarser
    assert_close(errors, on_device(np.sqrt(exact_moments(text, domains)[2] / 30)), tolerance)


@pytest.mark.parametrize(("keep", "count"), [(1, 1), (17, 17), (0.25, 25), (0.001, 1), (1.0, 100)])
@pytest.mark.parametrize("method", ["stable", "paper"])
def test_a_budget_keeps_that_many_of_the_best(backend, method, keep, count):
    inputs = prompts(3, 4, 100)
    selection = select_channels(*inputs, method, keep, backend=backend)
    embeddings, scores = summarise(*inputs, Rule(method), backend="torch")
    assert selection.counts.tolist() == [count] * 3
    merit = scores if method == "paper" else (embeddings - embeddings.mean(0)).abs()
    assert_keeps_the_best(selection, merit)


def test_baselines_keep_every_channel(backend):
    text, domains = prompts(3, 4, 50)
    ensemble = select_channels(text, domains, "ensemble", backend=backend)
    zero_shot = select_channels(text, None, "zero-shot", backend=backend)
    expected = torch.nn.functional.normalize(text.double() + domains.double().sum(1))
    assert_close(ensemble.weights, expected, 1e-6)
    assert torch.equal(zero_shot.weights, text)
    assert zero_shot.weights.data_ptr() != text.data_ptr()
    for selection in (ensemble, zero_shot):
        assert selection.mask.all()
        assert selection.counts.tolist() == [50] * 3
        assert selection.centre is None


@pytest.mark.parametrize("rule", [Rule(), Rule(keep=9), Rule("paper"), Rule("ensemble")], ids=str)
def test_streaming_equals_one_call(backend, rule, monkeypatch):
    text, domains = prompts(5, 3, 48)
    whole = select_channels(text, domains, rule.method, rule.keep, backend=backend)
    monkeypatch.setattr(chunks, "CPU_ELEMENTS", 100)
    for rows in (slice(0, 1), slice(1, 5)):
        summary = summarise(text[rows], domains[rows], rule, backend=backend)
        part = select(summary, rule, centre=whole.centre, backend=backend)
        assert torch.equal(part.mask, whole.mask[rows])
        assert_close(part.weights, whole.weights[rows], 1e-7)


def test_programs_that_take_several_classes(monkeypatch):
    moments = pytest.importorskip("prefer_kernels.gpu.moments")
    monkeypatch.setattr(moments, "ENOUGH_PROGRAMS", 3)
    inputs = prompts(11, 3, 20)
    ours, theirs = (select_channels(*inputs, backend=name) for name in ("triton", "torch"))
    assert_close(ours.centre, theirs.centre, 1e-6)
    assert_close(ours.weights, theirs.weights, 1e-6)


def test_any_strides(backend):
    text, domains = prompts(4, 5, 96)
    expected = channel_scores(text[:, ::2].clone(), domains[..., ::2].clone(), backend=backend)
    permuted = domains.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    for view in (domains[..., ::2], permuted[..., ::2]):
        assert_close(channel_scores(text[:, ::2], view, backend=backend), expected, 1e-6)
