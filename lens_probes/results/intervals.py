"""95 % intervals. All are in closed form, so they do not depend on a seed or on the rows' order."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Bounds = tuple[Any, Any]  # The low and the high end: two numbers, or two arrays.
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
