"""Cut a measurement into pieces that can be cached, and computed here or on Dask workers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from lens_probes.data.items import Item
from lens_probes.engine.grouping import group, group_for_hooks
from lens_probes.engine.plan import Plan, load_for
from lens_probes.engine.runner import Arrays, Condition, Runner
from lens_probes.jobs import workers
from lens_probes.jobs.digests import NoDigest, code_digest, digest
from lens_probes.jobs.store import Store
from lens_probes.jobs.workers import Piece
from lens_probes.models import user_hooks

Measurement = Callable[..., Arrays]  # (runner, items, plans, **settings) -> [condition, item, ...]

# A piece is one batch under neighbouring conditions, so that prefixes and layers stay shared.
# Each piece repeats the clean run, which costs about as much as two of its conditions.
CONDITIONS_PER_PIECE = 36  # On average.
# A condition that starts at a later token costs less, so a piece takes this many times as many.
_LIMITED_PER_CONDITION = 4


def compute(
    runner: Runner,
    measurement: Measurement,
    items: Sequence[Item],
    conditions: Sequence[Condition],
    *,
    together: bool = False,
    **settings: Any,
) -> Arrays:
    """Arrays of `[condition, item, ...]`. The first condition is the clean run of the others.

    Args:
        together: Keep all items in each piece, for a measurement of the set as a whole.
    """
    plans = runner.plans(conditions, items, grow=settings.get("max_new_tokens", 1) - 1)
    is_shared = runner.cache is not None or runner.client is not None
    if not is_shared and not any(plan.loaders for plan in plans):
        return measurement(runner, items, plans, **settings)

    # What a patch loads is held for one batch at a time, so patching always goes piece by piece.
    runs = even_runs(plans, runner.net.n_layers) if is_shared else [list(range(len(plans)))]
    pieces = [
        Piece(batch, run) for batch in _batches(runner, items, plans, together) for run in runs
    ]
    keys = _piece_keys(runner, measurement, items, conditions, settings, pieces)
    store = Store(runner.cache) if runner.cache and keys else None
    assembly = _Assembly(len(conditions), len(items))
    missing = {}
    for number, piece in enumerate(pieces):
        if store and (saved := store.get(keys[number])) is not None:
            assembly.add(piece, saved)
        else:
            missing[number] = piece

    def compute_here() -> Iterator[tuple[int, Arrays]]:
        for number, piece in missing.items():
            piece_items = [items[index] for index in piece.items]
            piece_plans = [plans[index] for index in piece.conditions]
            load_for(piece_plans, piece_items)
            yield number, measurement(runner, piece_items, piece_plans, **settings)

    if runner.client is None:
        finished = compute_here()
    else:
        finished = workers.scatter(runner, measurement, items, conditions, missing, settings)
    with runner.progress(len(missing), "pieces") as bar:
        for number, arrays in finished:
            if store:
                store.put(keys[number], arrays)
            assembly.add(pieces[number], arrays)
            bar.update()
    return assembly.arrays


def cache_key(runner: Runner, *inputs: Any) -> str | None:
    """A key for these inputs on this model, or None if they are not to be cached."""
    if runner.cache is None:
        return None
    try:
        if own_code := user_hooks.own_code(runner.net):
            raise NoDigest(f"the model carries hooks or modules of yours ({own_code[0]})")
        inputs_key = digest(inputs)
    except NoDigest as reason:
        warnings.warn(f"Not cached, since a change would go unnoticed: {reason}.", stacklevel=2)
        return None
    device = runner.net.device.type
    autocast = torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device))
    # A reference task is tokenised later, with these settings.
    tokenising = (runner.bos, repr(runner.encoder.chat_options))
    return digest([code_digest(), runner.checksum, tokenising, autocast, inputs_key])


def even_runs(plans: Sequence[Plan], n_layers: int) -> list[list[int]]:
    """Indices of neighbouring plans, each run led by the clean one and about as much work.

    Runs of one length would leave workers idle, since a late layer's heads cost little.
    """

    def cost(before: Plan, plan: Plan) -> int:
        """In blocks, with one for the output head."""
        changed = [edit.layer for edit in set(before.edits) ^ set(plan.edits)]
        return 1 + n_layers - (0 if plan.hooks else min(changed, default=0))

    costs = np.array([cost(*pair) for pair in pairwise(plans)])
    are_limited = all(
        plan.edits and all(edit.reach is not None for edit in plan.edits) for plan in plans[1:]
    )
    per_piece = CONDITIONS_PER_PIECE * (_LIMITED_PER_CONDITION if are_limited else 1)
    if len(costs) <= per_piece:
        return [list(range(len(plans)))]
    n_runs = math.ceil(len(costs) / per_piece)
    run_of = (costs.cumsum() - 1) * n_runs // costs.sum()
    return [[0, *(1 + np.flatnonzero(run_of == run)).tolist()] for run in np.unique(run_of)]


def _batches(
    runner: Runner, items: Sequence[Item], plans: Sequence[Plan], together: bool
) -> list[list[int]]:
    if together:
        return [list(range(len(items)))]
    if any(plan.hooks for plan in plans) or user_hooks.own_code(runner.net):
        return group_for_hooks(items, runner.budget)
    return group(items, runner.budget, share=True)


def _piece_keys(
    runner: Runner,
    measurement: Measurement,
    items: Sequence[Item],
    conditions: Sequence[Condition],
    settings: dict[str, Any],
    pieces: list[Piece],
) -> list[str]:
    """A key for each piece, or none at all if anything in them is not to be cached."""
    base = cache_key(runner, measurement.__module__, measurement.__name__, settings)
    if base is None:
        return []
    try:
        condition_keys = [digest(condition) for condition in conditions]
    except NoDigest:
        cache_key(runner, list(conditions))  # Warns of the cause.
        return []
    return [
        digest(
            [base, [items[i] for i in piece.items], [condition_keys[i] for i in piece.conditions]]
        )
        for piece in pieces
    ]


class _Assembly:
    """The arrays of a measurement, filled piece by piece in any order."""

    def __init__(self, n_conditions: int, n_items: int) -> None:
        self.shape = (n_conditions, n_items)
        self.arrays: Arrays = {}

    def add(self, piece: Piece, arrays: Arrays) -> None:
        # Every piece repeats the clean run. Keep one copy, the same whichever finishes first.
        skip = 0 if piece.conditions[1:2] in ([], [1]) else 1
        for name, values in arrays.items():
            if name not in self.arrays:
                self.arrays[name] = np.empty(self.shape + values.shape[2:], values.dtype)
            self.arrays[name][np.ix_(piece.conditions[skip:], piece.items)] = values[skip:]
