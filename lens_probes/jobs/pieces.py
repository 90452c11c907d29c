"""Cut a measurement into pieces that can be cached, and computed here or on Dask workers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lens_probes.data.tokens import Item
from lens_probes.engine.batches import group
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Condition, Runner
from lens_probes.jobs import workers
from lens_probes.jobs.store import NoDigest, Store, code_digest, digest
from lens_probes.models import user_hooks

Measurement = Callable[..., Arrays]  # (runner, items, plans, **settings) -> [condition, item, ...]

# A piece is one batch under a run of neighbouring conditions, so prefixes and layers stay shared.
# It repeats the reference pass, which costs about as much as two of its conditions.
CONDITIONS_PER_PIECE = 36  # On average.


def compute(
    runner: Runner,
    measurement: Measurement,
    items: Sequence[Item],
    conditions: Sequence[Condition],
    *,
    together: bool = False,
    **settings: Any,
) -> Arrays:
    """Arrays of `[condition, item, ...]`. The first condition is the reference of the others.

    Args:
        together: Keep all items in each piece, for a measurement of the set as a whole.
    """
    plans = runner.plans(conditions, items, grow=settings.get("max_new_tokens", 1) - 1)
    if runner.cache is None and runner.client is None:
        return measurement(runner, items, plans, **settings)

    batches = [list(range(len(items)))] if together else group(items, runner.budget, share=True)
    pieces = [(batch, run) for run in even_runs(plans, runner.net.n_layers) for batch in batches]
    store, keys = None, []
    if (
        base := cache_key(
            runner, measurement.__module__, measurement.__name__, settings, conditions[0]
        )
    ) is not None:
        named = [cache_key(runner, condition) for condition in conditions]
        if None not in named:
            store = Store(runner.cache or "")
            keys = [
                digest([base, [items[i] for i in b], [named[c] for c in run]]) for b, run in pieces
            ]

    arrays: Arrays = {}

    def place(number: int, piece: Arrays) -> None:
        batch, run = pieces[number]
        for name, values in piece.items():
            if name not in arrays:
                arrays[name] = np.empty(
                    (len(conditions), len(items), *values.shape[2:]), values.dtype
                )
            skip = int(run != pieces[0][1])  # Every run repeats the reference: keep the first's.
            arrays[name][np.ix_(run[skip:], batch)] = values[skip:]

    def here(numbers: list[int]) -> Iterator[tuple[int, Arrays]]:
        for number in numbers:
            batch, run = pieces[number]
            yield (
                number,
                measurement(runner, [items[i] for i in batch], [plans[c] for c in run], **settings),
            )

    missing = []
    for number in range(len(pieces)):
        if store is not None and (found := store.get(keys[number])) is not None:
            place(number, found)
        else:
            missing.append(number)
    if runner.client is None:
        finished = here(missing)
    else:
        finished = workers.scatter(
            runner, measurement, items, conditions, {n: pieces[n] for n in missing}, settings
        )
    with runner.progress(len(missing), "pieces") as bar:
        for number, piece in finished:
            if store is not None:
                store.put(keys[number], piece)
            place(number, piece)
            bar.update()
    return arrays


def even_runs(plans: Sequence[Plan], n_layers: int) -> list[list[int]]:
    """Indices of neighbouring plans, each run led by the reference and about as much work.

    Runs of one length would leave workers idle, since a late layer's heads cost little.
    """

    def cost(before: Plan, plan: Plan) -> int:
        """In blocks, with one for the output head."""
        changed = [edit.layer for edit in set(before.edits) ^ set(plan.edits)]
        return 1 + n_layers - (0 if plan.hooks else min(changed, default=0))

    costs = np.array([cost(*pair) for pair in pairwise(plans)])
    if len(costs) <= CONDITIONS_PER_PIECE:
        return [list(range(len(plans)))]
    count = math.ceil(len(costs) / CONDITIONS_PER_PIECE)
    run_of = (costs.cumsum() - 1) * count // costs.sum()
    return [[0, *(1 + np.flatnonzero(run_of == run)).tolist()] for run in np.unique(run_of)]


def cache_key(runner: Runner, *inputs: Any) -> str | None:
    """A key for these inputs on this model, or None if they are not to be cached."""
    if runner.cache is None:
        return None
    try:
        if user_hooks.attached(runner.net) or user_hooks.torch_hooks(runner.net):
            raise NoDigest("the model carries hooks of yours")
        return digest([code_digest(), runner.checksum, runner.bos, inputs])
    except NoDigest as reason:
        warnings.warn(f"Not cached, since a change would go unnoticed: {reason}.", stacklevel=2)
        return None
