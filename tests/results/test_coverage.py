"""How often each 95 % interval holds the truth, on seeded draws.

`python -m tests.results.test_coverage` prints the tables of docs/intervals.md.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lens_probes as lp
from lens_probes.results.intervals import Z, auroc, average_share, paired_shares, student, wilson

ROOT = Path(__file__).parents[2]
DRAWS = 20_000
FLIPS = [(1, 0), (2, 0), (5, 0), (10, 0), (5, 2), (15, 5)]  # Lost and gained, in %.
SHARES = [5, 25, 50, 75, 90, 95]
ONE_TASK = {f"{n}": [n] for n in (20, 50, 100, 500)}
SEVERAL_TASKS = {"10 and 500": [10, 500], "50 and 50": [50, 50], "7 tasks of 100": [100] * 7}


def covered(bounds, truth):
    return 100 * np.mean((bounds[0] <= truth) & (truth <= bounds[1]))


def flips(sizes, lost, gained):
    """For each draw and task: how many examples were gained, how many lost, and of how many."""
    chances = [gained / 100, lost / 100, 1 - (gained + lost) / 100]
    counts = np.random.default_rng(0).multinomial(sizes, chances, (DRAWS, len(sizes)))
    return counts[..., 0], counts[..., 1], np.array(sizes)


def paired_coverage(sizes, lost, gained, copies=1):
    counts = (copies * count for count in flips(sizes, lost, gained))
    return covered(paired_shares(*counts), (gained - lost) / 100)


def level_coverage(sizes, percent):
    n = np.array(sizes)
    hits = np.random.default_rng(0).binomial(n, percent / 100, (DRAWS, len(n)))
    return covered(wilson(hits / n, n) if len(n) == 1 else average_share(hits, n), percent / 100)


def mean_coverage(n, distribution):
    values = distribution.rvs((4000, n), random_state=0)
    return covered(student(values.mean(1), stats.sem(values, axis=1), n), distribution.mean())


def auroc_coverage(n, truth):
    rng, labels = np.random.default_rng(0), np.arange(n) % 2
    shift = np.sqrt(2) * stats.norm.ppf(truth)
    bounds = [auroc(labels, rng.normal(size=n) + shift * labels)[1:] for _ in range(500)]
    return covered(np.transpose(bounds), truth)


def tables():
    sizes = ONE_TASK | SEVERAL_TASKS
    paired = {name: [paired_coverage(n, *cell) for cell in FLIPS] for name, n in sizes.items()}
    paired["100, each five times"] = [paired_coverage([100], *cell, copies=5) for cell in FLIPS]
    level = {name: [level_coverage(n, share) for share in SHARES] for name, n in sizes.items()}
    others = {
        name: [
            *(mean_coverage(n, shape) for shape in (stats.norm(), stats.lognorm(1))),
            *(auroc_coverage(n, truth) for truth in (0.75, 0.95)),
        ]
        for name, (n,) in ONE_TASK.items()
    }
    yield markdown([f"{lost}, {gained}" for lost, gained in FLIPS], paired)
    yield markdown([f"{share} %" for share in SHARES], level)
    yield markdown(["Mean, normal", "Mean, log-normal", "AUROC 0.75", "AUROC 0.95"], others)


def markdown(columns, rows):
    lines = [["Examples", *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(f"{value:.1f}" for value in row)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@pytest.mark.parametrize("sizes", (ONE_TASK | SEVERAL_TASKS).values(), ids=str)
def test_a_change_in_accuracy_is_covered(sizes):
    assert min(paired_coverage(sizes, *cell) for cell in FLIPS) >= 92


@pytest.mark.parametrize("sizes", (ONE_TASK | SEVERAL_TASKS).values(), ids=str)
def test_an_accuracy_is_covered(sizes):
    assert min(level_coverage(sizes, share) for share in SHARES) >= 92


def normal_interval(gained, lost, n):
    change = (gained - lost) / n
    half = Z * np.sqrt(((gained + lost) / n - change**2) / n)
    return change - half, change + half


def test_the_simulation_catches_the_normal_interval():
    assert covered(normal_interval(*flips([20], 2, 0)), -0.02) < 40


@pytest.mark.parametrize("cell", FLIPS[2:], ids=str)
def test_coverage_costs_little_width_at_500_examples(cell):
    counts = flips([500], *cell)
    ours, normal = (np.ptp(f(*counts), axis=0).mean() for f in (paired_shares, normal_interval))
    assert ours < 1.15 * normal


@pytest.mark.parametrize("n", [1, 2, 3, 10, 60])
def test_a_paired_interval_is_in_range_has_a_width_and_holds_the_change(n):
    gained, lost = np.array([(up, down) for up in range(n + 1) for down in range(n + 1 - up)]).T
    low, high = paired_shares(gained[:, None], lost[:, None], np.array([n]))
    change = (gained - lost) / n
    assert ((low >= -1) & (low <= change) & (change <= high) & (high <= 1) & (low < high)).all()


def test_each_average_gets_the_interval_of_its_own_condition():
    """A comparison's conditions have missing keys, which pandas orders in its own way."""
    stored = lp.load_result(ROOT / "tests/stored/format-1/compare")
    rows = stored.rows.assign(correct=np.random.default_rng(0).random(len(stored.rows)) < 0.5)
    rows = rows.sample(frac=1, random_state=0)

    def averages(kind):
        table = lp.Result(kind, rows).summary().query("task == 'average' and metric == 'acc'")
        return table.set_index("condition").loc[:, "value":].sort_index()

    assert averages("compare")["low"].nunique() > 2
    pd.testing.assert_frame_equal(averages("compare"), averages("evaluate"))


def test_the_docs_show_these_figures():
    page = (ROOT / "docs" / "intervals.md").read_text("utf-8")
    assert all(table in page for table in tables())


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
    for cell in FLIPS[2:]:
        counts = flips([500], *cell)
        ours, normal = (np.ptp(f(*counts), axis=0).mean() for f in (paired_shares, normal_interval))
        print(f"Width at 500 examples and {cell}: {ours / normal:.3f} of the normal interval's")
