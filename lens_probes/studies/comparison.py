"""Is losing a few heads worse than losing half the weights?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, Literal, Unpack

import pandas as pd

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Task
from lens_probes.data.tasks import as_task, as_tasks
from lens_probes.engine.runner import Condition, Runner, RunOptions
from lens_probes.head import Head, Heads, as_heads
from lens_probes.interventions.heads import HeadEdit, layer_mean_heads, mean_heads, scale_heads
from lens_probes.interventions.pruning.prune import prune
from lens_probes.interventions.pruning.pruners import Method, as_methods
from lens_probes.interventions.pruning.weights import Weights
from lens_probes.models import weights
from lens_probes.models.network import Model
from lens_probes.readouts.likelihood import chance, scorable, score_doubts, score_tasks
from lens_probes.readouts.record import record
from lens_probes.results.result import Result
from lens_probes.studies.heads.effects import Effects, Metric
from lens_probes.studies.heads.sweep import greedy, random_groups

STANDARD_TASKS = ("boolq", "rte", "winogrande", "arc_challenge", "openbookqa")
_WAYS = list(product(("scale", "mean"), ("q", "z")))


def compare(
    model: Model,
    tasks: Any = STANDARD_TASKS,
    *,
    heads: Mapping[str, Heads] | None = None,
    prompts: Mapping[str, Any] | None = None,
    max_heads: int = 5,
    pruning: Sequence[Method] | Mapping[str, Weights] = ("wanda", "sparsegpt"),
    calibration: Any = None,
    limit: int | None = None,
    sparsity: float | str = 0.5,
    samples: int = 128,
    length: int | None = None,
    factor: float = 0.0,
    mean: Literal["heads", "dataset"] = "heads",
    reference: Any = None,
    metric: Metric = "angle",
    screen: int | None = None,
    random_draws: int = 4,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Result:
    """Zero-shot scores as 1, 2, … heads are ablated, beside pruned models (after Zhou et al.).

    Each series of heads is ablated by scaling and by a mean, at `q` (Undifferentiated Attention)
    and at `z` (Scaling Contribution). Rows: those of `evaluate`, plus `series, operation, site,
    n_heads`, and `share_changed`: the share of the blocks' matrix weights that a condition changes.
    A head counts as its slice of the query matrix (`q`) or of the output projection (`z`).

    Args:
        heads: Series by name, each an ordered list of heads.
        prompts: Series by name, each a set of prompts. The heads are then searched for, for each
            operation and site, by `metric` and with `screen` as in `search_heads`.
        pruning: Methods to run with `calibration`, `sparsity`, `samples` and `length` as in
            `prune`; or finished prunings by name.
        limit: Use the first examples of each task.
        factor: What the scaling multiplies by. Zhou et al. use 1e-5.
        mean: Over the `"heads"` of the layer, or over a `"dataset"`: `reference` if given, else a
            series' own prompts, else the tasks' prompts.
        random_draws: Random series per operation, at `q` and `z` in turn.
    """
    one_of("mean", mean, ("heads", "dataset"))
    at_least(1, max_heads=max_heads, screen=screen)
    at_least(0, random_draws=random_draws, seed=seed)
    pruning = pruning if isinstance(pruning, Mapping) else as_methods(pruning)
    _check_series(heads, prompts, pruning)
    if reference is not None and mean != "dataset":
        raise ValueError("reference= has no effect unless mean='dataset'.")
    loaded = as_tasks(tasks, limit=limit, names_only=True)
    scorable(loaded)
    runner = Runner(model, "hugging_face", **options)
    given = {name: list(as_heads(own))[:max_heads] for name, own in (heads or {}).items()}
    runner.net.check_heads(head for own in given.values() for head in own)
    searched = {name: as_task(source) for name, source in (prompts or {}).items()}
    fallback = (
        as_task(reference)
        if reference is not None
        else Task("tasks", (e for task in loaded for e in task))
    )

    def ablation(name: str, operation: str, site: Any, group: Sequence[Head]) -> HeadEdit:
        if operation == "scale":
            return scale_heads(group, factor, site=site)
        if mean == "heads":
            return layer_mean_heads(group, site=site)
        return mean_heads(
            group,
            reference=searched.get(name, fallback) if reference is None else fallback,
            site=site,
        )

    searcher = Runner(model, **options)
    searches = {
        (name, *way): Effects(searcher, [task], metric, partial(ablation, name, *way))
        for name, task in searched.items()
        for way in _WAYS
    }
    if not isinstance(pruning, Mapping):
        settings: dict[str, Any] = {
            "calibration": calibration,
            "sparsity": sparsity,
            "samples": samples,
            "length": length,
            "seed": seed,
        }
        pruning = {method: prune(model, method, **settings, **options) for method in pruning}
    lines = [(name, name, *way, own) for name, own in given.items() for way in _WAYS]
    lines += [
        (key[0], *key, greedy(effects, max_heads, "damage", screen)[0])
        for key, effects in searches.items()
    ]
    longest = max(len(line[-1]) for line in lines)
    for draw, own in enumerate(random_groups(runner.net, longest, random_draws, seed)):
        lines += [
            (f"random {draw + 1}", "random", operation, "qz"[draw % 2], own)
            for operation in ("scale", "mean")
        ]

    total = weights.block_size(runner.net)
    conditions: dict[str, Condition] = {"clean": ()} | {
        name: (pruned,) for name, pruned in pruning.items()
    }
    labels: list[tuple[Any, ...]] = [("clean", "clean", None, None, 0, 0.0)]
    labels += [
        (name, name, None, None, 0, (p.table["changed"] * p.table["size"]).sum() / total)
        for name, p in pruning.items()
    ]
    members = []
    for label, series, operation, site, own in lines:
        for size, head in enumerate(own, 1):
            name = f"{label}: {operation} {site} ×{size}"
            conditions[name] = (ablation(series, operation, site, own[:size]),)
            labels.append(
                (
                    name,
                    series,
                    operation,
                    site,
                    size,
                    size * runner.net.d_head * runner.net.cfg.d_model / total,
                )
            )
            members.append((label, operation, site, size, *head))
    rows = score_tasks(runner, loaded, conditions)
    rows = rows.merge(
        pd.DataFrame(
            labels, columns=["condition", "series", "operation", "site", "n_heads", "share_changed"]
        )
    )
    tables = {
        "chance": chance(loaded),
        "heads": pd.DataFrame(
            members, columns=["series", "operation", "site", "order", "layer", "head"]
        ),
    }
    settings = {"mean": mean, "seed": seed} | (
        {
            "search_metric": next(iter(searches.values())).name,
            "screen": screen,
            "search_bos": searcher.bos,
        }
        if searches
        else {}
    )
    data = loaded + [Task(f"{name} (search)", task) for name, task in searched.items()]
    result = record(
        "compare",
        rows,
        runner,
        data,
        conditions,
        settings,
        tables=tables,
        doubts=score_doubts(rows, loaded),
    )
    result.findings.extend(_findings(result.summary()))
    return result


def _check_series(heads: Any, prompts: Any, pruning: Any) -> None:
    if not heads and not prompts:
        raise ValueError(
            "Give heads={'name': ['9.6', ...]}, or prompts={'name': examples} to search on."
        )
    if not all(own is None or isinstance(own, Mapping) for own in (heads, prompts)):
        raise TypeError(
            "heads and prompts map a name to each series, as in heads={'mine': ['9.6', '9.9']}."
        )
    for entry in pruning if isinstance(pruning, Mapping) else ():
        if not isinstance(pruning[entry], Weights):
            raise TypeError(f"pruning[{entry!r}] must come from prune or load_weights.")
    names = ["clean", "random", *(heads or ()), *(prompts or ()), *pruning]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"The name {twice[0]!r} is taken. Every series needs its own, other than 'clean' and "
            "'random'."
        )


def _findings(summary: pd.DataFrame) -> list[str]:
    table = summary[summary["metric"] == "acc"]
    table = table[table["task"] == table["task"].iloc[-1]]  # The average, where there is one.
    fullest = table[table["n_heads"] == table.groupby("series")["n_heads"].transform("max")]
    findings = [f"The intact model scores {100 * table['value'].iloc[0]:.1f} %."]
    for series, own in fullest[~fullest["series"].isin(["clean", "random"])].groupby(
        "series", sort=False
    ):
        worst = own.loc[own["delta"].idxmin()]
        what = (
            f"The most harmful way to ablate {worst.n_heads} heads of {series} ({worst.operation} "
            f"at {worst.site})"
            if worst.n_heads
            else f"Pruning by {series}"
        )
        findings.append(
            f"{what} changes that by {100 * worst.delta:+.1f} points "
            f"({100 * worst.delta_low:+.1f} to {100 * worst.delta_high:+.1f})."
        )
    return findings
