"""Is losing a few heads worse than losing half the weights?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Unpack

import pandas as pd

from lens_probes.arguments import MAX_RANDOM_DRAWS, at_least, at_most, one_of
from lens_probes.data.example import Task
from lens_probes.data.tasks import as_task, as_tasks
from lens_probes.engine.entry import uses_model
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.head import Heads, as_selectors
from lens_probes.interventions.pruning.methods import Method, as_methods
from lens_probes.interventions.pruning.weights import Weights
from lens_probes.models.network import Model
from lens_probes.readouts.doubts import joining_doubts
from lens_probes.readouts.likelihood import chance, scorable, score_doubts, score_tasks
from lens_probes.readouts.metrics import Metric
from lens_probes.readouts.record import record
from lens_probes.results import kinds
from lens_probes.results.result import Result
from lens_probes.studies.calibration_draws import Calibration, add_draws
from lens_probes.studies.comparison_lines import (
    Line,
    Way,
    four_ways,
    heads_table,
    points_to_score,
    random_lines,
)
from lens_probes.studies.heads.effects import Effects
from lens_probes.studies.heads.search import check_group_size, greedy, random_groups

STANDARD_TASKS = ("boolq", "rte", "winogrande", "arc_challenge", "openbookqa")


class _PendingSearch(NamedTuple):
    """A line that has no heads yet, and the measurement by which to find them."""

    line: Line
    effects: Effects


@uses_model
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
    calibration_draws: int = 1,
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
        tasks: What to score, as in `evaluate`.
        heads: Series by name, each an ordered list of heads.
        prompts: Series by name, each a set of prompts. The heads are then searched for, for each
            operation and site, by `metric` and with `screen` as in `search_heads`.
        max_heads: The most heads of a series to ablate.
        pruning: Methods to run with `calibration`, `sparsity`, `samples` and `length` as in
            `prune`; or finished prunings by name.
        calibration_draws: Repeat each pruning on this many draws of calibration windows, up to
            10,000. The rows are those of the first. `tables["draws"]`, the findings and the figure
            show the spread.
        limit: Use the first examples of each task.
        factor: What the scaling multiplies by. Zhou et al. use 1e-5.
        mean: Over the `"heads"` of the layer, or over a `"dataset"`.
        reference: The prompts of that data set. Unless given, they are a series' own `prompts`,
            or else the tasks' prompts.
        random_draws: Random series per operation, at `q` and `z` in turn. Up to 10,000.
        seed: Draws the random series and the calibration windows.

    >>> mine = {"mine": ["0.1", "2.3"]}
    >>> result = lp.compare(model, "capitals", heads=mine, pruning=["magnitude"], limit=4)
    >>> result.rows["series"].unique().tolist()
    ['clean', 'magnitude', 'mine', 'random']
    """
    one_of("mean", mean, ("heads", "dataset"))
    at_least(1, max_heads=max_heads, screen=screen)
    at_least(0, random_draws=random_draws, seed=seed)
    at_most(MAX_RANDOM_DRAWS, random_draws=random_draws)
    methods = {} if isinstance(pruning, Mapping) else as_methods(pruning)
    _check_series(heads, prompts, list(methods) or pruning or [])
    scored = as_tasks(tasks, limit=limit, names_only=True)
    scorable(scored)
    scorer, searcher = Runner(model, "hugging_face", **options), Runner(model, **options)
    calibrated = Calibration(scorer, calibration, samples, length, calibration_draws, seed, options)
    calibrated.check(methods.values())

    # The heads and the searches are checked before pruning, which takes long.
    given = {
        name: list(scorer.net.select(as_selectors(series)[:max_heads])[:max_heads])
        for name, series in (heads or {}).items()
    }
    searched = {name: as_task(source) for name, source in (prompts or {}).items()}
    references = _references(mean, reference, [*given, *searched, "random"], searched, scored)
    ways = {name: four_ways(factor, task) for name, task in references.items()}
    searches = _prepare_searches(searcher, searched, ways, metric, max_heads)
    if not isinstance(pruning, Mapping):
        pruning = {name: calibrated.prune(method, sparsity) for name, method in methods.items()}

    lines = [Line(name, name, ablate, given[name]) for name in given for ablate in ways[name]]
    for line, effects in searches:
        lines.append(line._replace(heads=greedy(effects, max_heads, "damage", screen).heads))
    longest = max(len(line.heads) for line in lines)
    random = random_groups(scorer.net.heads, longest, random_draws, seed)
    lines += random_lines(random, ways["random"])

    points = points_to_score(scorer.net, pruning, lines)
    conditions = {point.condition: point.interventions for point in points}
    descriptions = pd.DataFrame(points).drop(columns="interventions")
    rows = score_tasks(scorer, scored, conditions).merge(descriptions)
    data = scored + [Task(f"{name} (search)", task) for name, task in searched.items()]
    tables = {"chance": chance(scored), "heads": heads_table(lines)}
    settings = {"mean": mean, "seed": seed, "calibration_draws": calibration_draws}
    settings |= _search_settings(searches, screen)
    doubts = score_doubts(rows, scored) + joining_doubts(scorer, scored)
    result = record(
        "compare", rows, scorer, data, conditions, settings, tables=tables, doubts=doubts
    )
    result.findings.extend(kinds.findings(result))
    if any("calibration" in pruned.settings for pruned in pruning.values()):

        def score(name: str, pruned: Weights) -> dict[str, pd.DataFrame]:
            return {"rows": score_tasks(scorer, scored, {name: (pruned,)})}

        repeated = {name: (method, sparsity) for name, method in methods.items()}
        add_draws(result, calibrated, repeated, score)
    return result


def _check_series(heads: Any, prompts: Any, pruning: Any) -> None:
    if not heads and not prompts:
        raise ValueError(
            "Give heads={'name': ['9.6', ...]}, or prompts={'name': examples} to search on."
        )
    if not all(series is None or isinstance(series, Mapping) for series in (heads, prompts)):
        raise TypeError(
            "heads and prompts map a name to each series, as in heads={'mine': ['9.6', '9.9']}."
        )
    if isinstance(pruning, Mapping):
        for name, pruned in pruning.items():
            if not isinstance(pruned, Weights):
                raise TypeError(f"pruning[{name!r}] must come from prune or load_weights.")
    names = ["clean", "random", *(heads or ()), *(prompts or ()), *pruning]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"The name {repeated[0]!r} is taken. Every series needs its own, other than 'clean' and "
            "'random'."
        )


def _references(
    mean: str, reference: Any, series: list[str], searched: Mapping[str, Task], scored: list[Task]
) -> Mapping[str, Task | None]:
    """For each series, the prompts that its mean is taken over. None is a mean over heads."""
    if mean == "heads":
        if reference is not None:
            raise ValueError("reference= has no effect unless mean='dataset'.")
        return dict.fromkeys(series)
    if reference is not None:
        return dict.fromkeys(series, as_task(reference))
    all_scored = Task("tasks", (example for task in scored for example in task))
    return {name: searched.get(name, all_scored) for name in series}


def _prepare_searches(
    runner: Runner,
    searched: Mapping[str, Task],
    ways: Mapping[str, list[Way]],
    metric: Metric,
    max_heads: int,
) -> list[_PendingSearch]:
    if searched:
        check_group_size(max_heads, runner.net.heads)
    return [
        _PendingSearch(Line(name, name, ablate, []), Effects(runner, [task], metric, ablate))
        for name, task in searched.items()
        for ablate in ways[name]
    ]


def _search_settings(searches: list[_PendingSearch], screen: int | None) -> dict[str, Any]:
    if not searches:
        return {}
    effects = searches[0].effects
    return {"search_metric": effects.name, "screen": screen, "search_bos": effects.runner.bos}
