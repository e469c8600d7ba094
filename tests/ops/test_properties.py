"""Seeded random shapes and values, where ties and edges are likely."""

import pytest
import torch

from prefer_fast.ops import Rule, Summary, masked_topk, pack_weights, select
from prefer_fast.ops.ranking import best_columns
from tests.ops.support import BACKENDS, DEVICE, FLOATS, assert_topk, exact_logits

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=15)
SEEDS = st.integers(0, 2**16)


def coarse(*shape, seed, levels=4):
    """Sixteenths, which add up exactly and so tie often."""
    draws = torch.randint(-levels, levels + 1, shape, generator=torch.Generator().manual_seed(seed))
    return (draws / 16).to(DEVICE)


@pytest.mark.parametrize("name", BACKENDS)
@seeded
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3000), st.integers(1, 70)),
    k=st.integers(1, 40),
    dtype=st.sampled_from(FLOATS),
    layout=st.sampled_from(["dense", "sparse"]),
    seed=SEEDS,
)
def test_topk_is_the_head_of_a_stable_sort(name, shape, k, dtype, layout, seed):
    batch, classes, channels = shape
    images = coarse(batch, channels, seed=seed)
    weights = pack_weights(coarse(classes, channels, seed=seed + 1), dtype=dtype, layout=layout)
    answer, exact = (
        masked_topk(images, weights, k=k, scale=8.0, backend=name),
        exact_logits(images, weights),
    )
    assert torch.equal(answer.indices, exact.sort(descending=True, stable=True).indices[:, :k])
    assert_topk(answer, exact, k, 8.0)


@seeded
@given(channels=st.integers(1, 300), keep=st.none() | st.floats(0.01, 1), seed=SEEDS)
def test_back_ends_choose_the_same_channels(channels, keep, seed):
    summary = Summary(coarse(2, channels, seed=seed), coarse(2, channels, seed=seed + 1) ** 3)
    reference, *others = (select(summary, Rule("paper", keep), backend=b) for b in BACKENDS)
    for other in others:
        assert torch.equal(other.mask, reference.mask)


@seeded
@given(
    width=st.integers(1, 30_000),
    k=st.integers(1, 50),
    levels=st.sampled_from([2, 10**4, 10**7]),
    seed=SEEDS,
)
def test_the_references_ranking_is_a_stable_sort(width, k, levels, seed):
    values = coarse(9, width, seed=seed, levels=levels)
    expected = values.sort(descending=True, stable=True)
    best, columns = best_columns(values, k)
    assert torch.equal(best, expected.values[:, :k])
    assert torch.equal(columns, expected.indices[:, :k])
