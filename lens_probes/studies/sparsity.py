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
from lens_probes.interventions.pruning.methods import Method, as_methods
from lens_probes.interventions.pruning.prune import prune
from lens_probes.interventions.pruning.pruners import as_sparsity
from lens_probes.models import weights
from lens_probes.models.network import Model
from lens_probes.readouts import likelihood
from lens_probes.readouts.record import record
from lens_probes.results.result import Result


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
    limit: int | None = None,
    window: int | None = None,
    max_windows: int | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Zero-shot scores, and perplexity if `text` is given, against sparsity.

    Only one pruning is held at a time. Rows: those of `evaluate`, plus `method` and `sparsity`;
    the windows' losses are in `tables["perplexity"]`. The other arguments are those of `prune`,
    `evaluate` and `perplexity`.

    >>> result = lp.sweep_sparsity(model, "capitals", methods=["magnitude"], limit=4)
    >>> result.rows["sparsity"].unique().tolist()
    [0.0, 0.2, 0.4, 0.5, 0.6]
    """
    methods = as_methods(methods)
    levels = [as_sparsity(level) for level in sparsities]
    if not methods or not levels or any(isinstance(level, tuple) for level in levels):
        raise ValueError(
            "Give at least one method, and sparsities as fractions. For n:m, use prune."
        )
    loaded = as_tasks(tasks, limit=limit, names_only=True)
    runner = Runner(model, "hugging_face", **options)
    weights.require_plain_weights(runner.net)
    windows = None if text is None else likelihood.text_windows(runner, text, window, max_windows)
    collected: dict[str, list[pd.DataFrame]] = defaultdict(list)

    def score(name: str, condition: Condition, **labels: Any) -> None:
        scores = likelihood.score_tasks(runner, loaded, {name: condition})
        collected["rows"].append(scores.assign(**labels))
        if windows is not None:
            losses = likelihood.score_windows(runner, windows, {name: condition})
            collected["perplexity"].append(losses.assign(**labels))

    score("clean", (), method="clean", sparsity=0.0)
    calibrated: dict[str, Any] = {"calibration": calibration, "samples": samples, "length": length}
    descriptions, notes = {}, []
    for method, level in product(methods, sorted(set(sparsities))):
        name = f"{method} {level:g}"
        pruned = prune(model, method, sparsity=level, **calibrated, **options)
        score(name, (pruned,), method=method, sparsity=level)
        collected["sparsity"].append(pruned.table.assign(condition=name))
        descriptions[name] = [repr(pruned)]
        notes += [f"{name}: {note}" for note in pruned.notes]
        del pruned  # Before the next one is made.

    tables = {name: pd.concat(frames, ignore_index=True) for name, frames in collected.items()}
    rows = tables.pop("rows")
    settings = {"interventions": descriptions} | (windows.protocol if windows else {})
    data = [*loaded, windows.task] if windows else loaded
    doubts = likelihood.score_doubts(rows, loaded)
    result = record("sparsity", rows, runner, data, {}, settings, tables=tables, doubts=doubts)
    result.warnings.extend(notes)
    return result
