"""What pruning costs at each sparsity."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any, Unpack

import pandas as pd

from lens_probes.data.tasks import as_tasks
from lens_probes.engine.entry import uses_model
from lens_probes.engine.runner import Condition, Runner, RunOptions
from lens_probes.interventions.pruning.methods import (
    Method,
    as_methods,
    method_name,
    needs_calibration,
)
from lens_probes.interventions.pruning.pruners import as_sparsity
from lens_probes.interventions.pruning.weights import Weights
from lens_probes.models import weights
from lens_probes.models.network import Model
from lens_probes.readouts import likelihood
from lens_probes.readouts.doubts import joining_doubts
from lens_probes.readouts.record import record
from lens_probes.results.result import Result
from lens_probes.studies.calibration_draws import Calibration, add_draws


@uses_model
def sweep_sparsity(
    model: Model,
    tasks: Any,
    text: Any = None,
    *,
    methods: Sequence[Method] = ("wanda", "sparsegpt"),
    sparsities: Sequence[float] = (0.2, 0.4, 0.5, 0.6),
    calibration: Any = None,
    samples: int = 128,
    length: int | None = None,
    calibration_draws: int = 1,
    seed: int = 0,
    limit: int | None = None,
    window: int | None = None,
    max_windows: int | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Zero-shot scores, and perplexity if `text` is given, against sparsity.

    Only one pruning is held at a time. Rows: those of `evaluate`, plus `method` and `sparsity`;
    the windows' losses are in `tables["perplexity"]`. The other arguments are those of `prune`,
    `evaluate` and `perplexity`.

    Args:
        calibration_draws: Repeat each pruning on this many draws of calibration windows, up to
            10,000. The rows are those of the first. `tables["draws"]`, the findings and the figures
            show the spread.
        seed: Draws the calibration windows.

    >>> result = lp.sweep_sparsity(model, "capitals", methods=["magnitude"], limit=4)
    >>> result.rows["sparsity"].unique().tolist()
    [0.0, 0.2, 0.4, 0.5, 0.6]
    """
    by_name = as_methods(methods)
    levels = [as_sparsity(level) for level in sparsities]
    if not by_name or not levels or any(isinstance(level, tuple) for level in levels):
        raise ValueError(
            "Give at least one method, and sparsities as fractions. For n:m, use prune."
        )
    loaded = as_tasks(tasks, limit=limit, names_only=True)
    runner = Runner(model, "hugging_face", **options)
    weights.require_plain_weights(runner.net)
    calibrated = Calibration(runner, calibration, samples, length, calibration_draws, seed, options)
    calibrated.check(by_name.values())
    windows = None if text is None else likelihood.text_windows(runner, text, window, max_windows)
    collected: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def score(name: str, pruned: Weights | None) -> dict[str, pd.DataFrame]:
        conditions: dict[str, Condition] = {name: () if pruned is None else (pruned,)}
        scores = {"rows": likelihood.score_tasks(runner, loaded, conditions)}
        if windows is not None:
            scores["perplexity"] = likelihood.score_windows(runner, windows, conditions)
        return scores

    def collect(scores: dict[str, pd.DataFrame], method: str, level: float) -> None:
        for name, table in scores.items():
            collected[name].append(table.assign(method=method, sparsity=level))

    collect(score("clean", None), "clean", 0.0)
    prunings = {
        f"{name} {level:g}": (by_name[name], level)
        for name, level in product(by_name, sorted(set(sparsities)))
    }
    descriptions, notes = {}, []
    for name, (method, level) in prunings.items():
        pruned = calibrated.prune(method, level)
        collect(score(name, pruned), method_name(method), level)
        collected["sparsity"].append(pruned.table.assign(condition=name))
        descriptions[name] = [repr(pruned)]
        notes += [f"{name}: {note}" for note in pruned.notes]
        del pruned  # Before the next one is made.

    tables = {name: pd.concat(frames, ignore_index=True) for name, frames in collected.items()}
    rows = tables.pop("rows")
    settings = {"interventions": descriptions, "calibration_draws": calibration_draws, "seed": seed}
    settings |= windows.protocol if windows else {}
    data = [*loaded, windows.task] if windows else loaded
    doubts = likelihood.score_doubts(rows, loaded) + joining_doubts(runner, loaded)
    result = record("sparsity", rows, runner, data, {}, settings, tables=tables, doubts=doubts)
    result.warnings.extend(notes)
    if any(map(needs_calibration, by_name.values())):
        add_draws(result, calibrated, prunings, score)
    return result
