"""Tests the statistics against scipy and statsmodels, and by their coverage in seeded simulations."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from evalsweep.orchestrator.history import inference, intervals, noise

TRIALS = 2000


def flips(random, n, fixed, broke):
    """Draws two checkpoints' marks, with these chances of a sample going each way."""
    kinds = random.choice(4, n, p=[fixed, broke, (1 - fixed - broke) / 2, (1 - fixed - broke) / 2])
    return np.isin(kinds, (1, 2)).astype(float), np.isin(kinds, (0, 2)).astype(float)


@pytest.mark.parametrize(("fixed", "broke"), [(0, 6), (3, 3), (15, 27), (40, 1), (1, 0)])
def test_right_or_wrong_marks_get_the_exact_mcnemar_test(fixed, broke):
    a, b = np.array([0] * fixed + [1] * broke + [1] * 50, float), np.array([1] * fixed + [0] * broke + [1] * 50, float)
    difference = inference.paired(a, b, 0.05)
    assert (difference.test, difference.value) == ("McNemar", pytest.approx(b.mean() - a.mean()))
    assert difference.p == pytest.approx(mcnemar([[50, broke], [fixed, 0]], exact=True).pvalue)


def test_other_marks_get_the_paired_t_test():
    a, b = np.random.default_rng(0).random((2, 30))
    difference, expected = inference.paired(a, b, 0.1), stats.ttest_rel(b, a)
    assert (difference.p, difference.low, difference.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval(0.9))
    )


def test_unpaired_difference_is_a_z_test():
    difference = inference.unpaired(0.1, [0.03, 0.04], 0.05)
    assert (difference.p, difference.low, difference.high) == pytest.approx(
        (2 * stats.norm.sf(2), *stats.norm.interval(0.95, 0.1, 0.05))
    )
    assert inference.unpaired(0.1, [0.03, None], 0.05).p is None


def test_holm_is_statsmodels_and_passes_over_what_was_not_tested():
    ps = list(np.random.default_rng(1).random(12) ** 3)
    assert inference.holm([*ps, None]) == pytest.approx([*multipletests(ps, method="holm")[1], None])


def test_no_flip_and_no_spread_are_no_certainty():
    same = inference.paired(np.ones(10), np.ones(10), 0.05)
    assert same.p == 1 and same.low < -0.1 and same.high > 0.1
    assert inference.paired(np.full(3, 0.25), np.full(3, 0.5), 0.05).p == 0.25


@pytest.mark.parametrize(
    ("n", "fixed", "broke"), [(30, 0.1, 0.1), (200, 0.02, 0.08), (1000, 0.1, 0.13), (50, 0.01, 0.01)]
)
def test_interval_covers_the_truth(n, fixed, broke):
    random = np.random.default_rng(n)
    differences = [inference.paired(*flips(random, n, fixed, broke), 0.05) for _ in range(TRIALS)]
    assert np.mean([difference.low <= fixed - broke <= difference.high for difference in differences]) >= 0.94


def test_interval_of_averaged_repeats_covers_the_truth():
    random, covered = np.random.default_rng(2), 0
    for _ in range(TRIALS):
        chances = random.random(60)
        difference = inference.paired(random.binomial(8, chances) / 8, random.binomial(8, 0.9 * chances) / 8, 0.05)
        covered += difference.low <= -0.05 <= difference.high
    assert 0.935 <= covered / TRIALS <= 0.965


def test_equal_checkpoints_seldom_differ_on_any_of_ten_tasks():
    random = np.random.default_rng(3)
    sweeps = ([inference.paired(*flips(random, 300, 0.1, 0.1), 0.05).p for _ in range(10)] for _ in range(500))
    assert np.mean([min(inference.holm(ps)) < 0.05 for ps in sweeps]) <= 0.06


@pytest.mark.parametrize(("n", "share"), [(200, 0.2), (2000, 0.1)])
def test_detectable_difference_is_found_four_times_in_five(n, share):
    random = np.random.default_rng(n)
    size = np.mean([inference.paired(*flips(random, n, share / 2, share / 2), 0.05).detectable for _ in range(100)])
    differences = [
        inference.paired(*flips(random, n, (share + size) / 2, (share - size) / 2), 0.05) for _ in range(TRIALS)
    ]
    assert 0.77 <= np.mean([difference.p < 0.05 for difference in differences]) <= 0.88


@pytest.mark.parametrize(("right", "n"), [(0, 40), (40, 40), (1, 2), (7, 300), (1, 1)])
def test_share_has_wilsons_interval(right, n):
    stderr = stats.sem([1] * right + [0] * (n - right)) if n > 1 else None
    expected = proportion_confint(right, n, method="wilson")
    assert intervals.interval("acc", right / n, stderr, n) == pytest.approx(expected, abs=1e-12)


def test_other_metrics_have_a_normal_interval_that_stays_where_the_metric_can_be():
    assert intervals.interval("answer_margin", 0.1, 0.2, 50) == pytest.approx(stats.norm.interval(0.95, 0.1, 0.2))
    assert intervals.interval("perplexity", 3, 2, 50)[0] == 0
    assert intervals.interval("f1", 0.5, None, 50) == (None, None)


def test_interval_of_a_mean_of_small_shares_covers_the_truth():
    random, shares, sizes, hits = np.random.default_rng(0), (0.01, 0.05), (40, 60), 0
    for _ in range(TRIALS):
        values = random.binomial(sizes, shares) / sizes
        rows = [
            {"metric": "acc", "value": value, "stderr": (value * (1 - value) / (n - 1)) ** 0.5, "n": n}
            for value, n in zip(values, sizes, strict=True)
        ]
        low, high = intervals.of_sum(values.mean(), [(0.5, row) for row in rows])
        assert low >= 0
        hits += low <= 0.03 <= high
    assert hits / TRIALS > 0.92


def test_weighted_tasks_get_welchs_test():
    one, other = np.random.default_rng(0).normal(0.1, 1, 30), np.random.default_rng(1).normal(0.2, 3, 12)
    difference = inference.stratified([one, other], [0.7, 0.3], 0.05)
    expected = stats.ttest_ind(0.7 * one, -0.3 * other, equal_var=False)
    assert (difference.p, difference.low, difference.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )


@pytest.mark.parametrize("sizes", [(20, 300), (100, 100, 100), (8, 8)])
def test_suite_of_equal_checkpoints_is_rarely_called_different(sizes):
    random, weights = np.random.default_rng(0), [1 / len(sizes)] * len(sizes)
    changes = ([np.subtract(*flips(random, n, 0.1, 0.1)) for n in sizes] for _ in range(TRIALS))
    assert np.mean([inference.stratified(parts, weights, 0.05).p < 0.05 for parts in changes]) < 0.065


def test_jitter_is_the_noise_whatever_the_trend_and_the_spacing():
    random = np.random.default_rng(0)
    steps = np.cumsum(random.integers(1, 5, 4000)).astype(float)
    assert noise.jitter(steps, 0.01 * steps + random.normal(0, 0.02, 4000)) == pytest.approx(0.02, rel=0.06)
