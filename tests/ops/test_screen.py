"""Screened top-k on a CPU gives the answers of scoring every class, whatever the weights."""

import copy
import gc
import pickle

import pytest
import torch

from prefer_fast.classifier.head import Head
from prefer_fast.ops import (
    copies,
    masked_topk,
    onednn,
    pack_weights,
    screen,
    screened_topk,
    torch_scoring,
)
from tests.ops.support import DEVICE, exact_logits, random_mask, unit

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or not onednn.serves(CPU, torch.float32), reason="needs an x86 CPU"
)


@pytest.fixture(autouse=True)
def small_screens(monkeypatch):
    """Many slabs, tiles and threads from few classes. Without VNNI, float64 does the products."""
    monkeypatch.setattr(copies, "MOST_WIDENED_ELEMENTS", 0)
    monkeypatch.setattr(screen, "SLAB_CLASSES", 1024)
    monkeypatch.setattr(screened_topk, "TILE_ELEMENTS", 1 << 14)
    monkeypatch.setattr(screened_topk, "TILE_ROWS", 24)
    monkeypatch.setattr(screened_topk, "usable_threads", lambda: 3)
    monkeypatch.setattr(screened_topk, "serves", lambda weights, k: True)
    if not onednn.serves(CPU, torch.int8):

        def by_floats(levels, scales):
            return lambda x: ((x.double() - 128) @ levels.double().T).float() * scales

        monkeypatch.setattr(onednn, "Int8Weights", by_floats)


@pytest.fixture
def unscreened_rows(monkeypatch):
    counts, narrow = [], screened_topk._narrow

    def counting(*arguments):
        found, chances = narrow(*arguments)
        counts.append(int((~found.screened).sum()))
        return found, chances

    monkeypatch.setattr(screened_topk, "_narrow", counting)
    return counts


def assert_right(answer, logits, k=5, scale=100.0):
    """Against float64. Classes that it cannot tell apart from float32 may fall either way."""
    scaled = logits * scale
    tolerance = 3e-6 * scaled.abs().amax(1, keepdim=True)
    assert ((answer.logits - scaled.topk(k).values).abs() <= tolerance).all()
    assert ((answer.logits - scaled.gather(1, answer.indices)).abs() <= tolerance).all()
    assert (answer.indices.sort(1).values.diff(dim=1) > 0).all()
    expected = scaled.softmax(1).gather(1, answer.indices)
    torch.testing.assert_close(answer.probabilities.double(), expected, rtol=0.01, atol=1e-30)
    assert (answer.log_normaliser - scaled.logsumexp(1)).abs().max() < 0.01


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("batch", "channels", "k"), [(1, 77, 5), (9, 128, 1), (100, 96, 12)])
def test_every_storage(unscreened_rows, layout, stored, batch, channels, k):
    matrix = unit(5001, channels, seed=1) + unit(channels, seed=2)
    weights = pack_weights(matrix, random_mask(5001, channels, 0.3), dtype=stored, layout=layout)
    images = unit(batch, channels)
    assert_right(masked_topk(images, weights, k=k), exact_logits(images, weights), k)
    assert set(unscreened_rows) == {0}


@pytest.mark.parametrize("scale", [1e-30, 0.01, 1.0, 20.0, 1000.0, 5000.0, 1e7])
def test_any_scale(scale):
    images, weights = unit(8, 64), pack_weights(unit(6000, 64, seed=1))
    answer = masked_topk(images, weights, scale=scale)
    if scale < 1e4:
        assert_right(answer, exact_logits(images, weights), scale=scale)
    assert torch.equal(answer.indices, exact_logits(images, weights).topk(5).indices)


def test_near_ties_far_below_the_screens_resolution(unscreened_rows):
    images, matrix = unit(4, 512), unit(6000, 512, seed=1)
    matrix[::7] = 0.3 * images.sum(0) + 1e-3 * matrix[::7]
    answer, plain = masked_topk(images, pack_weights(matrix)), masked_topk(images, matrix)
    assert_right(answer, exact_logits(images, matrix))
    assert torch.equal(answer.indices, plain.indices)
    assert unscreened_rows == [0]


def test_rounding_errors_that_all_point_at_the_image(unscreened_rows):
    """The best class rounds down in every channel and its rivals round up: the bound's worst."""
    back = screen.int8.rotate(torch.eye(64)).T
    levels = torch.full((21, 64), 50.51)
    levels[:, 0], levels[-1, 1:], levels[-1, 1:4] = 127, 50.49, 51.49
    matrix = torch.zeros(4096, 64)
    matrix[1:43:2] = levels @ back / 400  # odd rows, which the centre is not drawn from
    images = torch.ones(2, 64) @ back / 8
    answer = masked_topk(images, pack_weights(matrix), k=1)
    assert answer.indices.tolist() == [[41]] * 2
    assert unscreened_rows == [0]


@pytest.mark.parametrize("batch", [1, 3, 40])
@pytest.mark.parametrize("repeats", [1500, 5000])
def test_thousands_of_duplicates_tie_to_the_lowest(batch, repeats):
    images, matrix = unit(batch, 512) + unit(512, seed=2), unit(7000, 512, seed=1)
    places = torch.randperm(7000, generator=torch.Generator().manual_seed(0))[:repeats]
    matrix[places] = unit(512, seed=2)
    weights = pack_weights(matrix, dtype=torch.float16)
    answer = masked_topk(images, weights)
    assert torch.equal(answer.indices, places.sort().values[:5].expand(batch, -1))
    assert_right(answer, exact_logits(images, weights))


def test_duplicates_below_the_best_that_hold_most_of_the_probability(unscreened_rows):
    """They share one rounding error, which alone would move a probability by several percent."""
    topic, rival = unit(2, 256, seed=2)
    images = torch.nn.functional.normalize(topic + 0.02 * unit(60, 256))
    matrix = 0.1 * unit(9000, 256, seed=1)
    matrix[:5] += 0.4 * topic
    matrix[5::2] = 0.34 * topic + rival - (rival @ topic) * topic
    logits = exact_logits(images, matrix)
    assert (100 * logits).softmax(1)[:, 5::2].sum(1).min() > 0.3
    assert_right(masked_topk(images, pack_weights(matrix)), logits)
    assert set(unscreened_rows) == {0}


def test_a_few_sampled_classes_do_not_speak_for_thousands_of_empty_ones():
    images, matrix = unit(200, 256), torch.zeros(9000, 256)
    matrix[1:200:2] = 0.3 * unit(100, 256, seed=1)
    assert_right(masked_topk(images, pack_weights(matrix)), exact_logits(images, matrix))


@pytest.mark.parametrize("factor", [1e-20, 30.0, 1e4])
@pytest.mark.parametrize("where", [(3000,), (slice(None), 7), (slice(None, None, 500), 7)])
def test_weights_with_outliers(where, factor):
    images, matrix = unit(5, 64), unit(6000, 64, seed=1)
    matrix[where] *= factor
    answer = masked_topk(images, pack_weights(matrix), scale=10.0)
    assert_right(answer, exact_logits(images, matrix), scale=10.0)


def test_tiny_classes_keep_their_order_beside_a_huge_one():
    images, matrix = unit(1, 64), 1e-9 * unit(2000, 64, seed=1)
    matrix[1] = images[0]
    answer = masked_topk(images, pack_weights(matrix))
    assert torch.equal(answer.indices, exact_logits(images, matrix).topk(5).indices)


def test_rows_with_no_direction_spoil_no_others(unscreened_rows):
    images, matrix = unit(6, 64), unit(6000, 64, seed=1)
    weights = pack_weights(matrix)
    clean = masked_topk(images, weights)
    images[0], images[1, 5], images[2, 9] = 0, torch.nan, torch.inf
    answer, plain = masked_topk(images, weights), masked_topk(images, matrix)
    assert unscreened_rows == [0, 3]
    for ours, before, expected in zip(answer, clean, plain, strict=True):
        torch.testing.assert_close(ours[3:], before[3:])
        torch.testing.assert_close(ours[:3], expected[:3], equal_nan=True)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("widened", [False, True])
def test_a_copy_follows_its_weights(monkeypatch, inference, widened):
    monkeypatch.setattr(copies, "MOST_WIDENED_ELEMENTS", widened << 30)
    with torch.inference_mode(inference):
        images, weights = unit(40, 64), pack_weights(unit(6000, 64, seed=1), dtype=torch.float16)
        head = Head(weights, torch.zeros(64), 100.0)
        before = head(images).indices
        twins = copy.deepcopy(head), pickle.loads(pickle.dumps(head))
        head.load_state_dict(head.state_dict() | {"values": weights.values.flip(0)})
        assert torch.equal(head(images).indices, 5999 - before)
        assert all(torch.equal(twin(images).indices, before) for twin in twins)
        if not inference:
            weights.values[17] = images[0]
            assert masked_topk(images, weights).indices[0, 0] == 17


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.int8])
@pytest.mark.parametrize("batch", [1, 2, 40, 333])
def test_few_classes_by_each_product_and_in_steps(monkeypatch, layout, stored, batch):
    monkeypatch.setattr(copies, "MOST_WIDENED_ELEMENTS", 1 << 30)
    monkeypatch.setattr(torch_scoring, "_SHORT_PRODUCT", 50 * 700 * 512)
    matrix, mask = unit(700, 77, seed=1), random_mask(700, 77, 0.3)
    images, weights = unit(batch, 77), pack_weights(matrix, mask, dtype=stored, layout=layout)
    with torch.autocast("cpu", torch.bfloat16):
        answer = masked_topk(images.T.contiguous().T, weights)
    assert_right(answer, exact_logits(images, weights))


@pytest.mark.parametrize("widened", [False, True])
def test_a_copy_goes_when_its_weights_do(monkeypatch, widened):
    monkeypatch.setattr(copies, "MOST_WIDENED_ELEMENTS", widened << 30)
    gc.collect()
    weights, count = pack_weights(unit(3000, 64)), len(copies._copies)
    masked_topk(unit(1, 64), weights)
    assert len(copies._copies) == count + 1
    del weights
    assert len(copies._copies) == count


def test_a_screened_head_compiles_and_ignores_autocast():
    head, images = Head(pack_weights(unit(3000, 64)), unit(64), 100.0), unit(3, 64, seed=1)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        answer = torch.compile(head, fullgraph=True, backend="aot_eager")(images)
        eager = copy.deepcopy(head)(images)
    for other in (answer, eager):
        torch.testing.assert_close(other, head(images), rtol=0, atol=0)
