"""Screened top-k on a CPU gives the answers of scoring every class, whatever the weights."""

import copy
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import normalize

from prefer_fast.classifier.head import Head
from prefer_fast.ops import PackedWeights, masked_topk, pack_weights
from tests.ops.support import NUMBA, assert_close, assert_topk, exact_logits, random_mask, unit

pytestmark = [
    pytest.mark.skipif(not NUMBA, reason="needs an x86 CPU"),
    pytest.mark.usefixtures("three_threads"),
]


@pytest.fixture
def screened(monkeypatch):
    """Watches the real dispatch: the images that it screens, and those that the screen gives up."""
    from prefer_kernels.cpu import screened

    rank, seen = screened.rank, SimpleNamespace(images=[], failed=[])

    def watched(images, *arguments):
        *found, failed = rank(images, *arguments)
        seen.images.append(len(images))
        seen.failed.append(len(failed))
        return *found, failed

    monkeypatch.setattr(screened, "rank", watched)
    return lambda: (sum(seen.images), sum(seen.failed))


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
@pytest.mark.parametrize(
    ("batch", "channels", "k"), [(1, 77, 5), (9, 128, 1), (100, 96, 9), (600, 3, 2)]
)
def test_every_storage(screened, layout, stored, batch, channels, k):
    matrix = unit(5001, channels, seed=1) + unit(channels, seed=2)
    weights = pack_weights(matrix, random_mask(5001, channels, 0.3), dtype=stored, layout=layout)
    images = unit(batch, channels)
    assert_right(masked_topk(images, weights, k=k), exact_logits(images, weights), k)
    is_quicker = layout == "dense" and (stored != torch.int8 or batch > 1)
    assert screened()[0] == batch * is_quicker
    assert screened()[1] == 0 or channels == 3  # thousands nearly tie


def test_only_packed_weights_without_a_mask_are_screened(screened):
    images, matrix, mask = unit(40, 64), unit(6000, 64, seed=1), random_mask(6000, 64, 0.5)
    weights = pack_weights(matrix)
    assert_topk(masked_topk(images, matrix), exact_logits(images, matrix), 5)
    assert_topk(masked_topk(images, weights, mask), exact_logits(images, matrix, mask), 5)
    assert_topk(masked_topk(images, weights, k=500), exact_logits(images, matrix), 500)
    assert screened() == (0, 0)
    masked_topk(images, weights)
    assert screened() == (40, 0)


@pytest.mark.parametrize("bias", [None, -10.0])
def test_a_heads_centre_and_bias(screened, bias):
    embeddings, matrix, centre = 7 * unit(9, 96), unit(6000, 96, seed=1), unit(96, seed=2)
    answer = Head(pack_weights(matrix), centre, 100.0, bias, as_buffers=False)(embeddings)
    logits = exact_logits(normalize(embeddings), matrix + centre)
    if bias is None:
        assert_right(answer, logits)
    else:
        assert_close(answer.probabilities, (100 * logits.topk(5).values + bias).sigmoid(), 1e-4)
    assert screened() == (9, 0)


@pytest.mark.parametrize("scale", [1e-30, 0.01, 1.0, 20.0, 1000.0, 5000.0, 1e7])
def test_any_scale(scale):
    images, weights = unit(8, 64), pack_weights(unit(6000, 64, seed=1))
    answer = masked_topk(images, weights, scale=scale)
    if scale < 1e4:
        assert_right(answer, exact_logits(images, weights), scale=scale)
    assert torch.equal(answer.indices, exact_logits(images, weights).topk(5).indices)


def test_near_ties_far_below_the_screens_resolution(screened):
    images, matrix = unit(4, 512), unit(6000, 512, seed=1)
    matrix[::7] = 0.3 * images.sum(0) + 1e-3 * matrix[::7]
    answer, plain = masked_topk(images, pack_weights(matrix)), masked_topk(images, matrix)
    assert_right(answer, exact_logits(images, matrix))
    assert torch.equal(answer.indices, plain.indices)
    assert screened() == (4, 0)


@pytest.mark.parametrize("rounded", ["weights", "images"])
def test_rounding_errors_that_all_favour_the_rivals(screened, rounded):
    """The bound's worst case: the best class rounds down in every channel, and its rivals up."""
    from prefer_kernels.cpu.simd import LARGEST_SIGNED

    if rounded == "weights":
        images, levels = torch.ones(2, 64) / 8, torch.full((21, 64), 50.51)
        levels[:, 0], levels[-1, 1:], levels[-1, 1:4] = 127, 50.49, 51.49
    else:
        images, levels = torch.full((2, 64), float(LARGEST_SIGNED)), torch.zeros(21, 64)
        images[:, 16:40], images[:, 40:], images[:, 40] = 20.51, 20.49, 21.49
        images, levels[:-1, 16:40], levels[-1, 40:] = images / 400, 127, 127
    matrix = torch.zeros(4096, 64)
    matrix[1:43:2] = levels / 400  # odd rows, which the centre is not drawn from
    assert exact_logits(images, matrix).argmax(1).tolist() == [41] * 2
    # At a usual scale, the sample for the softmax would find the best class anyway.
    assert masked_topk(images, pack_weights(matrix), k=1, scale=0.01).indices.tolist() == [[41]] * 2
    assert screened() == (2, 0)


@pytest.mark.parametrize("factor", [3.0, 30.0, 1e4])
@pytest.mark.parametrize("channels", [[7], [0, 1, 2, 3], list(range(5, 77, 6))])
def test_images_with_huge_channels(channels, factor):
    images, matrix = unit(5, 77), unit(6000, 77, seed=1)
    images[:, channels] *= factor
    images = normalize(images)
    assert_right(masked_topk(images, pack_weights(matrix)), exact_logits(images, matrix))


def test_sparse_slots_in_any_order_and_with_repeats():
    images, generator = unit(6, 64), torch.Generator().manual_seed(0)
    packed = pack_weights(unit(6000, 64, seed=1), random_mask(6000, 64, 0.1), layout="sparse")
    parts = packed.tensors()
    parts["indices"][:, ::50] = torch.randint(9, (len(parts["values"]), 120), generator=generator)
    weights = PackedWeights.from_tensors(parts, 64)
    assert_right(masked_topk(images, weights), exact_logits(images, weights))


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_a_class_with_nan_comes_first_as_it_does_unscreened(layout):
    images, weights = unit(3, 64), pack_weights(unit(6000, 64, seed=1), layout=layout)
    weights.values[(4000, 5) if layout == "dense" else (5, 4000)] = torch.nan
    answer, plain = masked_topk(images, weights), masked_topk(images, weights.dense())
    assert answer.indices[:, 0].tolist() == [4000] * 3
    torch.testing.assert_close(answer, plain, equal_nan=True)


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


def test_duplicates_below_the_best_that_hold_most_of_the_probability(screened):
    """They share one rounding error, which alone would move a probability by several percent."""
    topic, rival = unit(2, 256, seed=2)
    images = normalize(topic + 0.02 * unit(60, 256))
    matrix = 0.1 * unit(9000, 256, seed=1)
    matrix[:5] += 0.4 * topic
    matrix[5::2] = 0.34 * topic + rival - (rival @ topic) * topic
    logits = exact_logits(images, matrix)
    assert (100 * logits).softmax(1)[:, 5::2].sum(1).min() > 0.3
    assert_right(masked_topk(images, pack_weights(matrix)), logits)
    assert screened()[0] == 60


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
    images, matrix = unit(1, 64), 1e-9 * unit(6000, 64, seed=1)
    matrix[1] = images[0]
    answer = masked_topk(images, pack_weights(matrix))
    assert torch.equal(answer.indices, exact_logits(images, matrix).topk(5).indices)


def test_rows_with_no_direction_spoil_no_others(screened):
    images, matrix = unit(6, 64), unit(6000, 64, seed=1)
    weights = pack_weights(matrix)
    clean = masked_topk(images, weights)
    images[0], images[1, 5], images[2, 9] = 0, torch.nan, torch.inf
    answer, plain = masked_topk(images, weights), masked_topk(images, matrix)
    assert screened() == (12, 2)
    for ours, before, expected in zip(answer, clean, plain, strict=True):
        torch.testing.assert_close(ours[3:], before[3:])
        torch.testing.assert_close(ours[:3], expected[:3], equal_nan=True)


WRITES = {
    "in place": lambda values, row: values[17].copy_(row),
    "through data": lambda values, row: values.data[17].copy_(row),
    "through numpy": lambda values, row: values.numpy().__setitem__(17, row.numpy()),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_the_screen_follows_every_write(inference, batch, write):
    with torch.inference_mode(inference):
        images, matrix = unit(batch, 64), unit(6000, 64, seed=1).half()
        weights, wrapped = pack_weights(matrix), PackedWeights.from_tensors({"values": matrix}, 64)
        head = Head(pack_weights(matrix), torch.zeros(64), 100.0)

        def leaders():
            answers = masked_topk(images, weights), masked_topk(images, wrapped), head(images)
            return [answer.indices[0, 0] == 17 for answer in answers]

        assert not any(leaders())
        for values in (weights.values, matrix, head.values):
            write(values, images[0])
        del values
        assert all(leaders())
        held = weights.values[:100]  # an alias from before the call must count too
        assert all(leaders())
        for values in (held, matrix, head.values):
            write(values, -images[0])
        assert not any(leaders())


def test_copies_of_a_head_keep_weights_of_their_own():
    images, weights = unit(40, 64), pack_weights(unit(6000, 64, seed=1), dtype=torch.float16)
    head = Head(weights, torch.zeros(64), 100.0)
    before = head(images).indices
    twins, shallow = (copy.deepcopy(head), pickle.loads(pickle.dumps(head))), copy.copy(weights)
    head.load_state_dict(head.state_dict() | {"values": weights.values.flip(0)})
    assert torch.equal(head(images).indices, 5999 - before)
    assert all(torch.equal(twin(images).indices, before) for twin in twins)
    assert torch.equal(masked_topk(images, shallow).indices, before)


@pytest.mark.parametrize(
    ("stored", "layout", "keeps"),
    [
        (torch.float16, "dense", True),
        (torch.int8, "dense", False),
        (torch.float16, "sparse", False),
    ],
)
def test_only_dense_floats_keep_a_screen_and_it_goes_with_them(stored, layout, keeps):
    weights = pack_weights(unit(6000, 64), dtype=stored, layout=layout)
    masked_topk(unit(1, 64), weights)
    assert (weights.screen_cache().screen is not None) == keeps
    cache = weakref.ref(weights.screen_cache())
    del weights
    assert cache() is None


def test_a_screened_head_compiles_and_ignores_autocast(screened):
    head, images = Head(pack_weights(unit(6000, 64)), unit(64), 100.0), unit(40, 64, seed=1)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        answer = torch.compile(head, fullgraph=True, backend="aot_eager")(images)
        eager = copy.deepcopy(head)(images)
    for other in (answer, eager):
        torch.testing.assert_close(other, head(images), rtol=0, atol=0)
    assert screened() == (160, 0)
