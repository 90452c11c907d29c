"""The p-values, against enumeration and SciPy's permutation test."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

import lens_probes as lp
from lens_probes.studies.pathway import nulls


def test_the_overlaps_p_value_counts_every_set_of_heads(load, examples):
    first, second = (lp.sweep_heads(load("llama"), examples, metric=m) for m in ("kl", "prob"))
    table = lp.head_overlap(first, second, top=6)
    for row in table.itertuples():
        top = set(first.heads[: row.top])
        shared = np.array([len(top & set(draw)) for draw in combinations(first.heads, row.top)])
        assert row.shared == len(top & set(second.heads[: row.top]))
        assert row.p_value == pytest.approx((shared >= row.shared).mean())
        assert row.expected == pytest.approx(shared.mean())
    assert len(table) == 6 and table["p_value"].min() < 1


def gap(metric, clean, edited, right):
    """Q − A, from the definitions."""
    predicted_wrong = clean > 0.5
    flipped = predicted_wrong != (edited > 0.5)
    change = np.where(predicted_wrong, edited, 1 - edited) - np.maximum(clean, 1 - clean)
    values = 100 * (right if metric == "accuracy" else change)
    return values[flipped].mean() - values[~flipped].mean()


@pytest.fixture(scope="module")
def outputs():
    """Three layers, in which the knockout's output depends more and more on being right."""
    rng = np.random.default_rng(1)
    right, clean = rng.random(80) < 0.5, rng.random((80, 3))
    flip = rng.random((80, 3)) < 0.5 + np.outer(right - 0.5, [0, 0.3, 0.9])
    edited = 0.5 + np.where(flip == (clean > 0.5), -1, 1) * rng.random((80, 3)) / 2
    return clean, edited, right


def test_the_gaps_p_values_and_bands_equal_scipys_permutation_test(outputs):
    clean, edited, right = outputs
    table = nulls.gaps(clean, edited, edited, {"accuracy": right}, 4000, 0)
    for row in table.itertuples():
        judge = stats.permutation_test(
            [edited[:, row.layer]],
            lambda shuffled, row=row: gap(row.metric, clean[:, row.layer], shuffled, right),
            permutation_type="pairings",
            n_resamples=4000,
            rng=5,
        )
        assert row.gap == pytest.approx(judge.statistic)
        # Four standard errors of the difference between two such estimates.
        noise = 4 * np.sqrt(2 * judge.pvalue * (2 - judge.pvalue) / 4000)
        assert row.p_value == pytest.approx(judge.pvalue, abs=noise)
        band = np.percentile(judge.null_distribution, [2.5, 97.5])
        assert [row.null_low, row.null_high] == pytest.approx(band, abs=0.1 * np.ptp(band))
    assert table["p_value"].min() == 2 / 4001 and table["p_value"].max() > 0.2


def test_a_seed_fixes_the_shuffles_and_so_the_exact_p_value(outputs):
    clean, edited, right = outputs
    rng = np.random.default_rng(7)
    orders = [rng.permutation(80) for _ in range(1200)]
    for row in nulls.gaps(clean, edited, edited, {"accuracy": right}, 1200, 7).itertuples():
        before, after = clean[:, row.layer], edited[:, row.layer]
        null = np.round([gap(row.metric, before, after[order], right) for order in orders], 8)
        tail = min((null >= round(row.gap, 8)).sum(), (null <= round(row.gap, 8)).sum())
        assert row.p_value == pytest.approx(min(1, 2 * (tail + 1) / 1201))
