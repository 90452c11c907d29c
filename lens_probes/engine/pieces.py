"""Cut a measurement into pieces that can be cached, and computed here or on Dask workers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lens_probes.data.tokens import Item
from lens_probes.engine import workers
from lens_probes.engine.batches import group
from lens_probes.engine.runner import Arrays, Condition, Runner
from lens_probes.engine.store import NoDigest, Store, code_digest, digest
from lens_probes.models import user_hooks

Measurement = Callable[..., Arrays]  # (runner, items, plans, **settings) -> [condition, item, ...]

# A piece is one batch under a run of neighbouring conditions, so prefixes and layers stay shared.
# It repeats the reference pass, which costs about as much as two of its conditions.
CONDITIONS_PER_PIECE = 36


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
    others = list(range(1, len(conditions)))
    runs = [
        [0, *others[i : i + CONDITIONS_PER_PIECE]]
        for i in range(0, len(others), CONDITIONS_PER_PIECE)
    ]
    pieces = [(batch, run) for run in runs or [[0]] for batch in batches]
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
