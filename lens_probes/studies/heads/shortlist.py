"""Choose the heads that a screen goes on to measure exactly."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import pandas as pd

from lens_probes.data.example import Task
from lens_probes.head import Head
from lens_probes.studies.heads.effects import Effects


def changes(rows: pd.DataFrame) -> pd.Series:
    """The mean change of each group."""
    return (rows["value"] - rows["clean"]).groupby(rows["group"]).mean()


def shortlist(
    effects: Effects,
    guesses: pd.DataFrame,
    size: int,
    worth: Callable[[pd.Series], pd.Series],
    base: Sequence[Head] = (),
    earlier: Collection[int] = (),
) -> list[int]:
    """The groups of `guesses`, which index the model's heads, whose change is worth most.

    A first-order estimate can be a hundred times too small in the first layer. So that layer's
    heads, the runners-up and a search's `earlier` shortlist are tried on a few prompts, and
    corrected by their error there. The angle belongs to the whole set, and has no such trial.
    """
    every, estimates = effects.runner.net.heads, changes(guesses)
    scores = worth(estimates).sort_values(ascending=False, kind="stable")
    sure = size // 2  # So small a trial may fill only half of the list.
    doubtful = [
        group
        for place, group in enumerate(scores.index)
        if place >= sure and (place < 3 * size or every[group].layer == 0 or group in earlier)
    ]
    if doubtful and effects.metric != "angle":
        keys, few = _few_prompts(effects)
        tried = few.measure([[*base, every[group]] for group in doubtful])
        there = guesses[pd.MultiIndex.from_frame(guesses[["task", "example"]]).isin(keys)]
        error = _levels(tried).to_numpy() - _levels(there)[doubtful]
        scores[doubtful] = scores[doubtful].clip(lower=worth(estimates[doubtful] + error))
        scores.iloc[:sure] = float("inf")
    return sorted(scores.nlargest(size).index)


def _levels(rows: pd.DataFrame) -> pd.Series:
    return rows.groupby("group")["value"].mean()


def _few_prompts(effects: Effects) -> tuple[list[tuple[str, int]], Effects]:
    """One prompt in 32, and at least two. They are picked by content, so order changes nothing."""
    pool = sorted(
        (str(example.prompt), str(example.answers), task.name, index, example)
        for task in effects.tasks
        for index, example in enumerate(task)
    )
    step = max(1, min(32, len(pool) // 2))
    chosen = pool[step // 2 :: step]
    task = Task("the screen's trial", (entry[-1] for entry in chosen))
    few = Effects(
        effects.runner, [task], effects.metric, effects.ablate, reference=effects.reference
    )
    return [entry[2:4] for entry in chosen], few
