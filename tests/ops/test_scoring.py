"""Logits and top-k against float64, on every back end."""

import pytest
import torch

from prefer_fast.ops import (
    chunks,
    masked_logits,
    masked_topk,
    merge_topk,
    pack_weights,
)
from prefer_fast.ops.reference import scoring as reference
from tests.ops.support import (
    DEVICE,
    FLOATS,
    assert_close,
    assert_topk,
    exact_logits,
    random_mask,
    unit,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# B, C, F, k. Between them they take every route through the top-k kernels.
SHAPES = [
    (1, 1, 1, 1),
    (3, 7, 512, 9),
    (17, 345, 77, 5),
    (2, 512, 640, 16),
    (2, 200, 33, 17),
    (3, 513, 768, 1),
    (2, 1500, 1152, 5),
    (1, 3001, 64, 100),
    (18, 2100, 40, 3),
    (65, 520, 96, 2),
    (1, 5000, 24, 20),
    (2, 300, 1280, 129),
]


@pytest.mark.parametrize(("batch", "classes", "channels", "k"), SHAPES)
def test_topk_matches_float64(backend, batch, classes, channels, k):
    images, weights = unit(batch, channels), unit(classes, channels, dtype=torch.float16, seed=1)
    answer = masked_topk(images, weights, k=k, backend=backend)
    assert_topk(answer, exact_logits(images, weights), k)


@pytest.mark.parametrize("image_type", FLOATS)
@pytest.mark.parametrize("stored", [*FLOATS, torch.int8])
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_every_pair_of_types(backend, image_type, stored, layout):
    images = unit(3, 80, dtype=image_type)
    weights = pack_weights(
        unit(70, 80, seed=1), random_mask(70, 80, 0.2), dtype=stored, layout=layout
    )
    exact = exact_logits(images, weights)
    assert_topk(masked_topk(images, weights, backend=backend), exact, 5)
    logits = masked_logits(images, weights, backend=backend)
    assert logits.dtype == torch.promote_types(image_type, stored)
    assert_close(logits, exact, max(2e-6, torch.finfo(logits.dtype).eps / 4))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize(("batch", "masked"), [(1, True), (2, False)])
def test_rescoring_reads_every_layout(backend, stored, layout, batch, masked):
    images, matrix = unit(batch, 48), unit(1300, 48, seed=1)
    weights = pack_weights(matrix, random_mask(1300, 48, 0.3), dtype=stored, layout=layout)
    mask = random_mask(1300, 48, 0.7, seed=2) if masked else None
    answer = masked_topk(images, weights, mask, k=1, backend=backend)
    assert_topk(answer, exact_logits(images, weights, mask), 1)


@pytest.mark.parametrize("batch", [1, 5, 19, 70])
@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("channels", [37, 144])
def test_masked_logits_match_float64(backend, batch, layout, channels):
    images, mask = unit(batch, channels), random_mask(261, channels, 0.5)
    weights = pack_weights(unit(261, channels, seed=1), dtype=torch.float16, layout=layout)
    logits = masked_logits(images, weights, mask, backend=backend)
    assert_close(logits, exact_logits(images, weights, mask), 2e-6)


@pytest.mark.parametrize(("classes", "k"), [(70_001, 5), (40_000, 20)])
def test_descent_through_tiles_and_groups(backend, classes, k):
    images, weights = unit(1, 8), unit(classes, 8, dtype=torch.float16, seed=1)
    weights[-1] = images[0]  # the last tile holds only a few classes
    answer = masked_topk(images, weights, k=k, backend=backend)
    assert_topk(answer, exact_logits(images, weights), k)


def test_a_batch_in_several_chunks(monkeypatch):
    topk = pytest.importorskip("prefer_kernels.gpu.topk")
    monkeypatch.setattr(topk, "WORKSPACE_BYTES", 1024)
    monkeypatch.setattr(topk, "plan_topk", topk.plan_topk.__wrapped__)
    images, weights = unit(131, 80), unit(700, 80, dtype=torch.float16, seed=1)
    answer = masked_topk(images, weights, k=1, backend="triton")
    assert_topk(answer, exact_logits(images, weights), 1)


@pytest.mark.parametrize("k", [3, 150])
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_pytorch_in_many_tiles(monkeypatch, k, layout):
    monkeypatch.setattr(chunks, "CPU_ELEMENTS", 16)
    monkeypatch.setattr(chunks, "GPU_ELEMENTS", 512)
    monkeypatch.setattr(reference, "TILE_ROWS", 4)
    images, mask = unit(11, 24, dtype=torch.float16), random_mask(700, 24, 0.5)
    weights = pack_weights(unit(700, 24, seed=1), dtype=torch.int8, layout=layout)
    exact = exact_logits(images, weights, mask)
    assert_topk(masked_topk(images, weights, mask, k, backend="torch"), exact, k)
    assert_close(masked_logits(images, weights, mask, backend="torch"), exact, 5e-4)


@pytest.mark.parametrize(("classes", "k"), [(90, 7), (700, 7), (700, 40), (20_000, 7), (900, 200)])
def test_ties_go_to_the_lower_index(backend, classes, k):
    # Small whole numbers multiply exactly, and most of them are negative.
    draws = torch.randint(-9, 2, (classes, 4), generator=torch.Generator().manual_seed(0))
    weights = draws.to(DEVICE, torch.float16)
    images = torch.tensor([[1.0, 1, 1, 0], [0, 0, 0, 0]], device=DEVICE)
    exact = exact_logits(images, weights)
    answer = masked_topk(images, weights, k=k, scale=1.0, backend=backend)
    assert torch.equal(answer.indices, exact.sort(descending=True, stable=True).indices[:, :k])
    assert_close(answer.probabilities[1], torch.full((k,), 1 / classes, device=DEVICE), 1e-7)


@pytest.mark.parametrize("classes", [9, 700, 2100])
@pytest.mark.parametrize("scale", [0.01, 5000.0])
def test_all_logits_negative(backend, classes, scale):
    images, weights = unit(2, 16).abs(), -unit(classes, 16, seed=1).abs()
    answer = masked_topk(images, weights, scale=scale, backend=backend)
    assert_topk(answer, exact_logits(images, weights), 5, scale)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("classes", [9, 700, 2100])
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_a_nan_image_spoils_only_its_own_row(backend, classes, layout):
    images, weights = unit(3, 16), pack_weights(unit(classes, 16, seed=1), layout=layout)
    clean = masked_topk(images, weights, backend=backend)
    images[1] = torch.nan
    answer = masked_topk(images, weights, backend=backend)
    for ours, expected in zip(answer, clean, strict=True):
        assert torch.equal(ours[::2], expected[::2])
    assert answer.probabilities[1].isnan().all()
    assert set(answer.indices[1].tolist()) <= set(range(classes))


def test_a_masked_nan_weight_is_ignored(backend):
    images, weights, mask = unit(2, 32), unit(9, 32, seed=1), random_mask(9, 32, 0.5)
    logits = masked_logits(images, weights.where(mask, torch.nan), mask, backend=backend)
    assert_close(logits, exact_logits(images, weights, mask), 2e-6)


def test_views_of_other_tensors(backend):
    images = unit(6, 128)[::2, 1::2]
    weights, mask = unit(64, 50, seed=1).T, random_mask(64, 100, 0.6).T[::2]
    assert_topk(
        masked_topk(images, weights, mask, backend=backend), exact_logits(images, weights, mask), 5
    )
    unaligned = unit(1 + 50 * 64, dtype=torch.float16)[1:].view(50, 64)
    for matrix in (unaligned.clone(), unaligned):
        assert_topk(masked_topk(images, matrix, backend=backend), exact_logits(images, matrix), 5)


def test_an_empty_batch(backend):
    images, weights = unit(0, 8), unit(3, 8)
    assert masked_logits(images, weights, backend=backend).shape == (0, 3)
    shapes = [tensor.shape for tensor in masked_topk(images, weights, backend=backend)]
    assert shapes == [(0, 3), (0, 3), (0, 3), (0,)]


def test_merging_ranges_of_classes_equals_scoring_them_together():
    images, weights = unit(4, 16), unit(30, 16, seed=1).repeat(2, 1)
    images, weights = (images * 8).round() / 8, (weights * 8).round() / 8
    parts = []
    for start, stop in [(0, 2), (2, 31), (31, 60)]:
        part = masked_topk(images, weights[start:stop], k=6, backend="torch")
        parts.append(part._replace(indices=part.indices + start))
    merged, exact = merge_topk(parts, 6), exact_logits(images, weights)
    assert_topk(merged, exact, 6)
    assert torch.equal(merged.indices, exact.sort(descending=True, stable=True).indices[:, :6])
