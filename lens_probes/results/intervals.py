"""95 % intervals. All are in closed form, so they do not depend on a seed or on the rows' order."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float, Real
from numpy.typing import ArrayLike
from scipy import stats

Bounds = tuple[Any, Any]  # The low and the high end: two numbers, or two arrays.
Counts = Real[np.ndarray, "*case task"]
Z = float(stats.norm.ppf(0.975))


def student(mean: Any, error: Any, n: Any) -> Bounds:
    """Student's t interval around a mean with this standard error."""
    half = stats.t.ppf(0.975, np.where(n > 1, n - 1, np.nan)) * error
    return mean - half, mean + half


def wilson(share: Any, n: Any) -> Bounds:
    """Wilson's interval for a share, which has a width even at 0 and 1."""
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * np.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return np.clip(centre - half, 0, share), np.clip(centre + half, share, 1)


def average_share(hits: Counts, n: Counts) -> Bounds:
    """The interval for the unweighted mean of several tasks' shares (after Price and Bonett 2004).

    It is the normal interval, after z²/2 imagined hits and as many misses are added to the data.
    """
    added = Z**2 / 2 * _parts_of_variance(n)
    size = n + 2 * added
    share = (hits + added) / size
    return _mean_of_tasks(hits / n, share, share * (1 - share) / size, lowest=0)


def paired_shares(gained: Counts, lost: Counts, n: Counts) -> Bounds:
    """The interval for the change in a share, averaged over tasks (Bonett and Price 2012 for one).

    Of `n` examples, `gained` went from no to yes and `lost` from yes to no. It is the normal
    interval, after one imagined example of each sort is added. So it has a width even if none flip.
    """
    added = _parts_of_variance(n)
    size = n + 2 * added
    up, down = (gained + added) / size, (lost + added) / size
    variance = (up + down - (up - down) ** 2) / size
    return _mean_of_tasks((gained - lost) / n, up - down, variance, lowest=-1)


def _parts_of_variance(n: Counts) -> Float[np.ndarray, "*case task"]:
    """How the imagined examples are shared out: a small task is the least certain, and gets most."""
    return (1 / n) / (1 / n).sum(-1, keepdims=True)


def _mean_of_tasks(
    observed: np.ndarray, adjusted: np.ndarray, variance: np.ndarray, lowest: float
) -> Bounds:
    """The normal interval around the adjusted mean. It holds the observed mean, and stays in range."""
    mean, centre = observed.mean(-1), adjusted.mean(-1)
    half = Z * np.sqrt(variance.sum(-1)) / variance.shape[-1]
    return np.clip(centre - half, lowest, mean), np.clip(centre + half, mean, 1)


def auroc(
    labels: ArrayLike, scores: ArrayLike, minus: ArrayLike | None = None
) -> tuple[float, float, float]:
    """The area under the ROC curve with DeLong's interval; or its paired lead over `minus`."""
    positive = np.asarray(labels, dtype=bool)
    if positive.all() or not positive.any():
        return np.nan, np.nan, np.nan
    sides = _placements(positive, np.asarray(scores))
    if minus is not None:
        sides = [
            ours - theirs
            for ours, theirs in zip(sides, _placements(positive, np.asarray(minus)), strict=True)
        ]
    value = float(sides[0].mean())
    half = Z * np.sqrt(
        sum(side.var(ddof=1) / len(side) if len(side) > 1 else np.nan for side in sides)
    )
    return (
        value,
        float(np.maximum(value - half, 0 if minus is None else -1)),
        float(np.minimum(value + half, 1)),
    )


def _placements(positive: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    """The share of negatives below each positive, and of positives above each negative."""
    ranks = stats.rankdata(scores)
    below = (ranks[positive] - stats.rankdata(scores[positive])) / (~positive).sum()
    above = 1 - (ranks[~positive] - stats.rankdata(scores[~positive])) / positive.sum()
    return [below, above]
