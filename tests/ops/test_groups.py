"""Sums by group, against float64."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prefer_fast import PreferError, pack_weights
from prefer_fast.ops import group_scoring
from prefer_fast.ops.group_scoring import group_logits, grouped_topk, rank_groups
from prefer_fast.ops.grouping import FAN, group_classes
from tests.ops.support import DEVICE, assert_close, assert_topk, exact_logits, random_mask, unit


def shuffled(sizes):
    group_of = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    order = torch.randperm(len(group_of), generator=torch.Generator().manual_seed(0))
    return group_of[order].to(DEVICE)


def exact_groups(scaled, group_of, count):
    """float64 sums and peaks [B, G], a group at a time."""
    members = [scaled.where(group_of == group, -torch.inf) for group in range(count)]
    return [torch.stack([f(m, 1) for m in members], 1) for f in (torch.logsumexp, torch.amax)]


def check(images, weights, sizes, backend, k=5):
    group_of = shuffled(sizes)
    top = grouped_topk(images, weights, group_classes(group_of), k, backend=backend)
    sums, peaks = exact_groups(100 * exact_logits(images, weights), group_of, len(sizes))
    assert_topk(top, sums / 100, k)
    assert_close(top.peaks, peaks.gather(1, top.indices), 4e-4)


@pytest.mark.parametrize(
    ("sizes", "cell"),
    [([64, 32, 600], 32), ([16, 15, 48, 14], 16), ([4, 7, 90, 3], 4), ([1] * 40 + [2, 20], 1)],
)
@pytest.mark.parametrize("batch", [1, 20])
def test_sums_match_float64_for_every_size_of_cell(backend, sizes, cell, batch):
    assert group_classes(shuffled(sizes)).slots.shape[1] == cell
    check(unit(batch, 64), unit(sum(sizes), 64, dtype=torch.float16, seed=1), sizes, backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_every_way_to_store_weights(backend, dtype, layout):
    weights = pack_weights(unit(150, 48), random_mask(150, 48, 0.2), dtype=dtype, layout=layout)
    check(unit(3, 48, seed=1), weights, [30, 100, 20], backend)


@pytest.mark.parametrize("k", [20, 129])
def test_many_groups_and_a_large_k(backend, k):
    check(unit(2, 16), unit(2200, 16, dtype=torch.float16, seed=1), [1] * 2200, backend, k)


def test_a_batch_in_several_runs(backend, monkeypatch):
    monkeypatch.setattr(group_scoring, "WORKSPACE_CELLS", 7)
    check(unit(5, 32), unit(128, 32, dtype=torch.float16, seed=1), [32, 96], backend)


def test_a_group_far_below_the_best_keeps_its_logit(backend):
    weights = torch.eye(16, device=DEVICE)[:1] * torch.tensor([[1.0], [-1], [-0.9]], device=DEVICE)
    groups = group_classes(torch.tensor([0, 1, 2], device=DEVICE))
    top = grouped_topk(weights[:1], weights, groups, backend=backend)
    assert top.indices.tolist() == [[0, 2, 1]]
    assert_close(top.logits.cpu(), torch.tensor([[100.0, -90, -100]]), 1e-4)


def test_centre_bias_empty_groups_and_bad_rows(backend):
    embeddings, centre = 3 * unit(3, 32), 0.5 * unit(32, seed=2)
    embeddings[1] = 0
    weights, group_of = unit(70, 32, seed=1), shuffled([40, 0, 30])
    groups = group_classes(group_of, 4)
    logits = group_logits(embeddings, weights, groups, 10.0, centre, -2.0, backend)
    top = rank_groups(*logits, 9, True, backend)
    scaled = 10 * (embeddings.double() / 3) @ (weights + centre).double().T - 2
    sums, _ = exact_groups(scaled, group_of, 4)
    assert top.logits[1, 0].isnan()
    assert top.indices[::2, 2:].tolist() == [[1, 3], [1, 3]]
    assert_close(top.probabilities[::2], sums.sigmoid().gather(1, top.indices)[::2], 1e-5)


def test_ties_go_to_the_lower_group_and_no_image_gives_no_row(backend):
    weights, groups = unit(1, 16).repeat(6, 1), group_classes(shuffled([2, 2, 2]))
    assert grouped_topk(unit(1, 16), weights, groups, backend=backend).indices.tolist() == [
        [0, 1, 2]
    ]
    assert grouped_topk(unit(0, 16), weights, groups, backend=backend).peaks.shape == (0, 3)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 2, 5, 31, 33, 600, 9000]), max_size=8))
def test_every_class_reaches_its_own_group_once(sizes):
    group_of = shuffled([*sizes, 1]).cpu()
    groups = group_classes(group_of)
    runs = [[c for c in cell if c < len(group_of)] for cell in groups.slots.tolist()]
    for bounds in groups.bounds:
        assert bounds.diff().max() <= FAN
        ends = bounds.tolist()
        runs = [[c for run in runs[a:b] for c in run] for a, b in pairwise(ends)]
    assert runs == [(group_of == g).nonzero().flatten().tolist() for g in range(len(sizes) + 1)]


def test_torch_compile_traces_it():
    images, weights, groups = unit(3, 16), unit(9, 16, seed=1), group_classes(shuffled([4, 5]))
    compiled = torch.compile(grouped_topk, fullgraph=True, backend="aot_eager")
    for ours, theirs in zip(
        grouped_topk(images, weights, groups), compiled(images, weights, groups), strict=True
    ):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: group_classes(torch.tensor([0.0, 1])), "must be integers"),
        (lambda: group_classes(torch.tensor([0, -1])), "numbered from 0"),
        (lambda: group_classes(torch.tensor([0, 10**12])), "19,999,999"),
        (lambda: group_classes(torch.tensor([0, 3]), 2), "from 0 to 1"),
        (lambda: grouped_topk(unit(1, 8), unit(2, 8), torch.tensor([0, 1])), "group_classes"),
        (lambda: grouped_topk(unit(1, 8), unit(2, 8), group_classes(shuffled([3]))), "3 classes"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(PreferError, match=message):
        call()
