"""Would the gaps between the groups appear without two pathways?

The groups are defined by flipping, so a gap in ΔP follows from the definition, and a gap in
accuracy can merely restate the probe's accuracy. The null keeps both sets of probe outputs and
only shuffles which sample got which knockout output.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float

from lens_probes.results.summary import SMALLEST_GROUP

Probabilities = Float[np.ndarray, "example layer"]


def flips(clean: np.ndarray, edited: np.ndarray) -> np.ndarray:
    return (clean > 0.5) != (edited > 0.5)


def delta_p(clean: np.ndarray, edited: np.ndarray) -> np.ndarray:
    """The change, in percentage points, in the probability of the class predicted on the clean pass."""
    return 100 * np.where(clean > 0.5, edited - clean, clean - edited)


def gaps(
    clean: Probabilities,
    edited: Probabilities,
    shifted: Probabilities,
    traits: dict[str, np.ndarray],
    permutations: int,
    seed: int,
) -> pd.DataFrame:
    """Each layer's Q − A gaps, with their permutation band and what the mean shift alone gives."""
    rng = np.random.default_rng(seed)
    orders = np.stack([rng.permutation(len(clean)) for _ in range(permutations)])
    records = []
    for layer in range(clean.shape[1]):
        before = clean[:, layer]
        after = np.vstack([edited[:, layer], shifted[:, layer], edited[orders, layer]])
        flipped = flips(before, after)
        for name, values in (
            {"probe_delta_p": delta_p(before, after)} | {k: 100.0 * v for k, v in traits.items()}
        ).items():
            gap = _gap(values, flipped)
            null = gap[2:][np.isfinite(gap[2:])]
            low = high = p_value = np.nan
            if len(null) and np.isfinite(gap[0]):
                low, high = np.percentile(null, [2.5, 97.5])
                tail = min((null >= gap[0] - 1e-9).sum(), (null <= gap[0] + 1e-9).sum())
                p_value = min(1.0, 2 * (tail + 1) / (len(null) + 1))
            # A gap that is nearer to zero than the null's is no evidence of anything.
            exceeds = bool(gap[0] > max(high, 0) + 1e-9 or gap[0] < min(low, 0) - 1e-9)
            within = [
                _gap(values[0, side] if values.ndim == 2 else values[side], flipped[0, side])
                for side in (before <= 0.5, before > 0.5)
            ]
            records.append(
                (layer, name, gap[0], low, high, p_value, exceeds, gap[1], *map(float, within))
            )
    columns = [
        "layer",
        "metric",
        "gap",
        "null_low",
        "null_high",
        "p_value",
        "exceeds_null",
        "mean_shift_gap",
    ]
    return pd.DataFrame(records, columns=[*columns, "gap_predicted_right", "gap_predicted_wrong"])


def directions(clean: Probabilities, edited: Probabilities) -> pd.DataFrame:
    """Each layer's groups against the clean prediction."""
    wrong, flipped = clean > 0.5, flips(clean, edited)
    counts = {
        "flipped_to_wrong": flipped & ~wrong,
        "flipped_to_right": flipped & wrong,
        "stayed_right": ~flipped & ~wrong,
        "stayed_wrong": ~flipped & wrong,
    }
    return pd.DataFrame({name: cells.sum(0) for name, cells in counts.items()}).reset_index(
        names="layer"
    )


def _gap(values: np.ndarray, flipped: np.ndarray) -> np.ndarray:
    """The mean over flipped samples less that over the others; NaN if either group is too small."""
    sizes = flipped.sum(-1), (~flipped).sum(-1)
    sums = (values * flipped).sum(-1), (values * ~flipped).sum(-1)
    gap = sums[0] / np.maximum(sizes[0], 1) - sums[1] / np.maximum(sizes[1], 1)
    return np.where(np.minimum(*sizes) >= SMALLEST_GROUP, gap, np.nan)
