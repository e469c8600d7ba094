"""The refit against least squares in float64."""

import pytest
import torch

from prefer_fast import PreferError, ops
from prefer_fast.ops import chunks, refitting
from tests.ops.support import DEVICE, assert_close, prompts, unit

pytestmark = pytest.mark.usefixtures("poisoned_memory")

CHANNELS = 32
# Channels that move together, about a mean that is far from zero, as CLIP's do.
PROJECTION = unit(40, 12, seed=3) @ unit(12, CHANNELS, seed=4) + unit(40, CHANNELS, seed=5) / 5
IMAGES = torch.nn.functional.normalize(unit(600, 40, seed=6) @ PROJECTION + unit(CHANNELS, seed=7))


def signal_of(inputs):
    ensembles = ops.select_channels(*inputs, "ensemble", backend="torch").weights.double()
    return ensembles - ensembles.mean(0)


@pytest.mark.parametrize("keep", [None, 8])
def test_the_kept_weights_are_the_least_squares_ones(backend, keep):
    inputs = prompts(2, 4, CHANNELS)
    plain = ops.select_channels(*inputs, keep=keep, backend="torch")
    found = ops.select_channels(*inputs, keep=keep, projection=PROJECTION, backend=backend)
    assert torch.equal(found.counts, plain.counts)
    assert torch.equal(found.mask.sum(1), found.counts)
    assert torch.equal(found.mask, found.weights != 0)
    moments = (PROJECTION.T @ PROJECTION).double().cpu()
    moments += refitting._RIDGE * moments.diag().mean() * torch.eye(CHANNELS)
    rows = signal_of(inputs), found.mask, found.weights, plain.weights
    for dense, mask, refitted, masked in zip(*(part.cpu() for part in rows), strict=True):
        best = torch.zeros_like(dense)
        best[mask] = torch.linalg.solve(moments[mask][:, mask], (moments @ dense)[mask])
        least, ours, before = (
            (dense - w) @ moments @ (dense - w) for w in (best, refitted, masked)
        )
        assert least <= ours < min(1.25 * least, 0.7 * before)


def test_calibration_brings_other_images_logits_closer():
    inputs = prompts(20, 4, CHANNELS)
    errors = []
    for hints in ({}, {"projection": PROJECTION}, {"calibration": 5 * IMAGES[:300]}):
        weights = ops.select_channels(*inputs, keep=8, **hints, backend="torch").weights
        errors.append((IMAGES[300:].double() @ (weights - signal_of(inputs)).T).square().mean())
    assert errors[0] > 1.2 * errors[1] > 2 * errors[2]


def test_a_refit_in_pieces_equals_one_call(monkeypatch):
    text, domains = prompts(9, 3, CHANNELS)
    whole = ops.select_channels(text, domains, keep=6, projection=PROJECTION, backend="torch")
    monkeypatch.setattr(chunks, "CPU_ELEMENTS", 100)
    rule, refit = ops.Rule(keep=6), ops.Refit(PROJECTION)
    summary = ops.summarise(text[2:], domains[2:], rule, backend="torch")
    part = ops.select(summary, rule, centre=whole.centre, refit=refit, backend="torch")
    assert_close(part.weights, whole.weights[2:], 1e-5)


def test_a_lone_class_keeps_nothing_and_a_full_budget_everything(backend):
    lone = ops.select_channels(*prompts(1, 2, CHANNELS), projection=PROJECTION, backend=backend)
    assert (lone.counts.tolist(), lone.mask.any(), lone.weights.any()) == ([0], False, False)
    inputs = prompts(2, 2, CHANNELS)
    full = ops.select_channels(*inputs, keep=1.0, calibration=IMAGES, backend=backend)
    assert_close(full.weights, signal_of(inputs), 1e-6)


def test_compiling_and_autocast_change_nothing():
    def choose(text, domains):
        return ops.select_channels(text, domains, keep=8, calibration=IMAGES, backend="torch")

    inputs = prompts(3, 4, CHANNELS, torch.float16)
    expected = choose(*inputs)
    assert expected.weights.dtype == torch.float16
    torch.compiler.reset()
    with torch.autocast(DEVICE, torch.bfloat16):
        found = torch.compile(choose, fullgraph=True, backend="aot_eager")(*inputs)
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"calibration": IMAGES, "method": "paper"}, "calibration applies to the stable method"),
        ({"calibration": IMAGES[:, 1:]}, "has 31 channels but the classes have 32"),
        ({"calibration": IMAGES[:0]}, "finite, and not all zero"),
        ({"projection": PROJECTION / 0}, "finite, and not all zero"),
        ({"projection": PROJECTION[0]}, "must have shape"),
    ],
)
def test_mistakes(options, cause):
    with pytest.raises(PreferError, match=cause):
        ops.select_channels(*prompts(2, 2, CHANNELS), **options, backend="torch")
