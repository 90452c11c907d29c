"""Heads against pruning, like for like: the score against the share of weights removed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple, Unpack

import pandas as pd

from lens_probes.arguments import MAX_RANDOM_DRAWS, at_least, at_most
from lens_probes.data.example import Task
from lens_probes.data.tasks import as_tasks
from lens_probes.engine.entry import uses_model
from lens_probes.engine.progress import heading
from lens_probes.engine.runner import Condition, Runner, RunOptions
from lens_probes.head import Head, Heads
from lens_probes.interventions.heads import scale_heads
from lens_probes.interventions.pruning.methods import Method, as_methods
from lens_probes.interventions.pruning.pruners import as_sparsity, heads_to_remove
from lens_probes.interventions.pruning.weights import Weights
from lens_probes.models import weights
from lens_probes.models.network import Model, Network
from lens_probes.readouts.doubts import joining_doubts
from lens_probes.readouts.likelihood import chance, scorable, score_doubts, score_tasks
from lens_probes.readouts.record import record_effects
from lens_probes.results.kinds.removal import ATTRIBUTED, LEAST_IMPORTANT
from lens_probes.results.result import Result
from lens_probes.studies.calibration_draws import Calibration
from lens_probes.studies.heads.ranking_prompts import either_way, ranking_questions
from lens_probes.studies.heads.search import random_groups

_N_TOP_HEADS = 5  # Of a sweep.


class _HeadSet(NamedTuple):
    """Heads that are removed together: one point of a series."""

    condition: str
    series: str
    heads: Sequence[Head]


@uses_model
def compare_removal(
    model: Model,
    tasks: Any,
    ranking: Heads | Result,
    *,
    methods: Sequence[Method] = ("wanda", "sparsegpt"),
    sparsities: Sequence[float] = (0.2, 0.4, 0.5, 0.6, 0.7, 0.8),
    head_sparsities: Sequence[float] = (0.1, 0.25, 0.5, 0.75),
    calibration: Any = None,
    samples: int = 128,
    length: int | None = None,
    random_draws: int = 3,
    seed: int = 0,
    limit: int | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Zero-shot scores against the share of the blocks' weights that is removed, by five series.

    The series are your heads, one more at a time; the least important heads, by Wanda-sp; random
    heads; and each pruning method. The findings say at which sparsity a method costs as much as
    all your heads do. A removed head is scaled by 0. It counts as its slices of the query and
    output matrices, and of the key and value matrices once no other head uses them.

    Rows: those of `evaluate`, plus `series, n_heads, sparsity` (of a pruning) and `share_removed`.
    Only one pruning is held at a time. The other arguments are those of `prune` and `evaluate`.

    Args:
        ranking: Your heads in order; a search; or a sweep, whose five most damaging heads are taken.
            Find them on other examples than `tasks`.
        head_sparsities: The shares of each layer's heads that Wanda-sp removes. One that is less
            than a head is left out.
        random_draws: How many series of random heads, up to 10,000.
        seed: Draws those, and the calibration windows.

    >>> text = lp.sample_tokens(model, samples=16)  # For a paper, calibrate on "c4".
    >>> curves = lp.compare_removal(
    ...     model, "capitals", ["0.1", "2.3"], sparsities=[0.5], calibration=text, limit=4
    ... )
    >>> curves.rows["series"].unique().tolist()
    ['clean', 'attributed heads', 'least important heads', 'random', 'wanda', 'sparsegpt']
    """
    at_least(0, random_draws=random_draws, seed=seed)
    at_most(MAX_RANDOM_DRAWS, random_draws=random_draws)
    by_name, levels = as_methods(methods), _fractions(sparsities)
    if not by_name or not levels:
        raise ValueError("Give at least one method, and at least one sparsity above 0.")
    scored = as_tasks(tasks, limit=limit, names_only=True)
    scorable(scored)
    runner = Runner(model, "hugging_face", **options)
    net = runner.net
    weights.require_plain_weights(net)
    attributed = _attributed(net, ranking)
    calibrated = Calibration(runner, calibration, samples, length, 1, seed, options)

    head_sets = [*_growing(ATTRIBUTED, ATTRIBUTED, attributed, range(1, len(attributed) + 1))]
    head_sets += _least_important(calibrated, _fractions(head_sparsities))
    sizes = sorted({len(head_set.heads) for head_set in head_sets})
    for draw, order in enumerate(random_groups(net.heads, sizes[-1], random_draws, seed), 1):
        head_sets += _growing(f"random {draw}", "random", order, sizes)
    rows = [_without_heads(runner, scored, head_sets)]

    described = {ATTRIBUTED: [repr(scale_heads(attributed))]}
    notes: dict[str, None] = {}  # Without repeats.
    for number, (name, level) in enumerate(product(by_name, levels), 1):
        with heading(f"Pruning {number}/{len(by_name) * len(levels)}"):
            pruned = calibrated.prune(by_name[name], level)
            rows.append(_with_pruning(runner, scored, name, level, pruned))
        described[f"{name} {level:g}"] = [repr(pruned)]
        notes |= dict.fromkeys(f"{name}: {note}" for note in pruned.notes)
        del pruned  # Before the next one is made.

    all_rows = pd.concat(rows, ignore_index=True)
    doubts = score_doubts(all_rows, scored) + joining_doubts(runner, scored)
    result = record_effects(
        "removal",
        all_rows,
        runner,
        scored,
        {},
        {"interventions": described, "sparsities": levels, "seed": seed},
        tables={"chance": chance(scored), "heads": _heads_table(head_sets)},
        doubts=doubts + _overlap_doubts(ranking, scored),
    )
    result.warnings.extend(notes)
    return result


def _fractions(sparsities: Sequence[float]) -> list[float]:
    """In rising order. The intact model stands for 0."""
    levels = [as_sparsity(level) for level in sparsities]
    fractions = [level for level in levels if not isinstance(level, tuple)]
    if len(fractions) < len(levels):
        raise ValueError("Give sparsities as fractions: n:m does not lie on their curve.")
    return sorted(set(fractions) - {0})


def _attributed(net: Network, ranking: Heads | Result) -> list[Head]:
    if isinstance(ranking, Result):
        ranking = ranking.top(_N_TOP_HEADS) if ranking.kind == "sweep" else ranking.heads
        if not ranking:
            raise ValueError("No head of this sweep does any damage. Give a list of heads.")
    return list(net.select(ranking))


def _growing(name: str, series: str, order: list[Head], sizes: Sequence[int]) -> Iterator[_HeadSet]:
    return (_HeadSet(f"{name} ×{size}", series, order[:size]) for size in sizes)


def _least_important(calibrated: Calibration, shares: list[float]) -> Iterator[_HeadSet]:
    n_heads = calibrated.runner.net.n_heads
    for count in sorted({heads_to_remove(share, n_heads) for share in shares} - {0}):
        heads = calibrated.prune("wanda", count / n_heads, unit="head").heads
        yield _HeadSet(f"{LEAST_IMPORTANT} ×{len(heads)}", LEAST_IMPORTANT, heads)


def _without_heads(runner: Runner, tasks: list[Task], head_sets: list[_HeadSet]) -> pd.DataFrame:
    """The rows of the intact model and of each set of heads."""
    conditions: dict[str, Condition] = {"clean": ()}
    about = [("clean", "clean", 0, 0.0)]
    for condition, series, heads in head_sets:
        conditions[condition] = (scale_heads(heads),)
        share = weights.freed_by(runner.net, heads) / weights.block_size(runner.net)
        about.append((condition, series, len(heads), share))
    table = pd.DataFrame(about, columns=["condition", "series", "n_heads", "share_removed"])
    return score_tasks(runner, tasks, conditions).merge(table).assign(sparsity=0.0)


def _with_pruning(
    runner: Runner, tasks: list[Task], series: str, sparsity: float, pruned: Weights
) -> pd.DataFrame:
    share = pruned.sparsity * pruned.table["size"].sum() / weights.block_size(runner.net)
    rows = score_tasks(runner, tasks, {f"{series} {sparsity:g}": (pruned,)})
    return rows.assign(series=series, n_heads=0, share_removed=share, sparsity=sparsity)


def _heads_table(head_sets: list[_HeadSet]) -> pd.DataFrame:
    rows = [(condition, *head) for condition, _, heads in head_sets for head in heads]
    return pd.DataFrame(rows, columns=["condition", "layer", "head"])


def _overlap_doubts(ranking: Heads | Result, tasks: list[Task]) -> list[str]:
    if not isinstance(ranking, Result) or "questions" not in ranking.tables:
        return []
    used = set(ranking_questions(ranking)["question"])
    n_shared = sum(bool(either_way(example) & used) for task in tasks for example in task)
    if not n_shared:
        return []
    return [
        f"The heads were chosen on {n_shared} of the examples that are scored, which overstates "
        "their cost. Score other examples."
    ]
