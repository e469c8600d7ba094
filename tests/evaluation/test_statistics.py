import numpy as np
import pytest
from scipy.stats import binomtest

from prefer_fast.evaluation import statistics


@pytest.mark.parametrize(("right", "images"), [(0, 9), (3, 10), (640, 1000), (35, 35)])
def test_one_domain_has_wilsons_interval(right, images):
    expected = binomtest(right, images).proportion_ci(method="wilson")
    estimate = statistics.accuracy([np.arange(images) < right])
    assert np.array(estimate) / 100 == pytest.approx([right / images, *expected])


def test_intervals_cover_the_truth_95_times_in_100():
    random, sizes = np.random.default_rng(0), (80, 400, 1500)
    ours, theirs = np.array([0.7, 0.9, 0.5]), np.array([0.55, 0.85, 0.48])
    covered = []
    for _ in range(2000):
        hardness = [random.random(size) for size in sizes]
        hits, baseline = (list(map(np.less, hardness, shares)) for shares in (ours, theirs))
        mean, gain = statistics.accuracy(hits), statistics.gain(hits, baseline)
        truths = 100 * ours.mean(), 100 * (ours - theirs).mean()
        covered.append([mean.low < truths[0] < mean.high, gain.low < truths[1] < gain.high])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.025)


def test_wilcoxon():
    draws = np.arange(1.0, 11)
    assert statistics.wilcoxon(draws, 0) == pytest.approx(2 / 2**10)
    assert statistics.wilcoxon(draws, draws + 1e-13) == 1
