"""Generalised Ships (Zhou et al.): the angle between leading left singular vectors of hidden states."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from scipy import stats

from lens_probes.data.tokens import Item
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Runner

_HELD = 2**24  # Numbers of hidden state to hold at a time: 64 MB.


def subspaces(runner: Runner, items: Sequence[Item], plans: Sequence[Plan], *, rank: int) -> Arrays:
    """For each plan, the `left` vectors of the uncentred prompt × d_model matrix after the final norm."""
    step = max(8, _HELD // (len(items) * runner.net.cfg.d_model))
    left = np.empty((len(plans), len(items), rank))
    for first in range(1, max(len(plans), 2), step):
        chosen = [0, *range(first, min(first + step, len(plans)))]
        for index, states in zip(
            chosen, hidden(runner, items, [plans[i] for i in chosen])["hidden"], strict=True
        ):
            left[index] = leading(states, rank)[0]
    return {"left": left}


def hidden(runner: Runner, items: Sequence[Item], plans: Sequence[Plan]) -> Arrays:
    return runner.measure(
        items,
        plans,
        lambda state: {"hidden": state.per_read(runner.net.normalise(state.final)).float()},
    )


def leading(
    states: Float[np.ndarray, "prompt d_model"], rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first left and right singular vectors, as columns, in float64."""
    left, _, right = torch.linalg.svd(torch.from_numpy(states).double(), full_matrices=False)
    return left[:, :rank].numpy(), right[:rank].T.numpy()


def angle(
    first: Float[np.ndarray, "*batch prompt rank"], second: Float[np.ndarray, "*batch prompt rank"]
) -> np.ndarray:
    """The sum of the principal angles between two column spaces, in degrees."""
    overlap = np.linalg.qr(first)[0].swapaxes(-1, -2) @ np.linalg.qr(second)[0]
    return np.degrees(np.arccos(np.linalg.svd(overlap, compute_uv=False).clip(max=1))).sum(-1)


def interval(
    first: Float[np.ndarray, "prompt rank"], second: Float[np.ndarray, "prompt rank"]
) -> tuple[float, float]:
    """A seeded 95 % bootstrap over the prompts' rows, with the right singular vectors held fixed."""
    order = np.argsort(np.abs(first[:, 0]), kind="stable")
    found = stats.bootstrap(
        (order,),
        lambda rows, axis: angle(first[rows], second[rows]),
        n_resamples=400,
        method="percentile",
        rng=0,
    )
    return float(found.confidence_interval.low), float(found.confidence_interval.high)
