"""Which heads matter: one at a time, and as a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd
from scipy import stats

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Task
from lens_probes.data.tasks import as_tasks
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.head import Head, Heads, as_heads
from lens_probes.interventions.heads import scale_heads
from lens_probes.models.network import Model, Network
from lens_probes.readouts.record import record
from lens_probes.results.result import Result
from lens_probes.studies.heads.effects import Ablation, Effects, Metric
from lens_probes.studies.heads.shortlist import changes, shortlist


def sweep_heads(
    model: Model,
    examples: Any,
    *,
    ablate: Ablation = scale_heads,
    metric: Metric = "kl",
    screen: int | None = None,
    heads: Heads | None = None,
    rank: int = 1,
    **options: Unpack[RunOptions],
) -> Result:
    """Ablate every head alone, and measure the effect at the last prompt token.

    Rows: `condition, layer, head, estimated, task, example, value, clean`. The summary has a row
    per head: `value` is the metric under the ablation and `delta` its change. `.ranked()` and
    `.heads` sort by the size of that change.

    Args:
        ablate: A function from heads to an intervention, such as
            `partial(mean_heads, reference="ioi_abc")`.
        metric: `"kl"` is KL(clean ‖ ablated) in nats (Ships). `"angle"` is generalised Ships, in
            degrees, one value for the whole set. Neither needs answers. `"logit_diff"`, `"prob"`
            and `"loss"` concern the gold answer's first token. Or a function
            `fn(clean_log_probs, edited_log_probs, examples)` that returns a value per example.
        screen: Estimate all heads from one gradient pass, then measure only this many, the
            most promising. The others are marked `estimated`, and can be far off.
        heads: Sweep only these.
        rank: How many singular vectors the angle compares.
    """
    at_least(1, screen=screen)
    tasks, runner = as_tasks(examples), Runner(model, **options)
    chosen = runner.net.heads if heads is None else sorted(as_heads(heads))
    runner.net.check_heads(chosen)
    effects = Effects(runner, tasks, metric, ablate, rank=rank)
    settings = {"metric": effects.name, "screen": screen, "rank": rank}
    example = {f"each head, as {chosen[0]}": effects.condition(chosen[:1])}
    result = record("sweep", sweep_rows(effects, chosen, screen), runner, tasks, example, settings)
    top = result.ranked().query("not estimated").head(5)
    listed = ", ".join(f"L{row.layer}H{row.head} ({row.delta:+.3g})" for row in top.itertuples())
    result.findings.append(f"The largest changes in {effects.name}: {listed}.")
    return result


def search_heads(
    model: Model,
    examples: Any,
    *,
    k: int,
    ablate: Ablation = scale_heads,
    metric: Metric = "kl",
    direction: Literal["damage", "improve"] = "damage",
    screen: int | None = None,
    held_out: Any = None,
    random_draws: int = 3,
    rank: int = 1,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Result:
    """Grow a group of k heads greedily (Sahara, Zhou et al.). `.heads` lists them in the order found.

    Each round ablates the group plus each other head, scores that against the intact model, and
    keeps the best. Rows: `condition` (`"found"` or `"random"`), `split, n_heads, task, example,
    value, clean`. `ablate`, `metric`, `screen` and `rank` are as in `sweep_heads`.

    Args:
        direction: Damage is a lower `prob` or `logit_diff`, and a higher value of any other metric.
        held_out: Other examples, or a fraction of these to keep out of the search. The effect on
            them shows whether the group generalises.
        random_draws: Random groups to average, for comparison.
    """
    one_of("direction", direction, ("damage", "improve"))
    at_least(1, k=k, screen=screen)
    at_least(0, random_draws=random_draws, seed=seed)
    runner = Runner(model, **options)
    splits, original = _splits(as_tasks(examples), held_out, seed)
    effects = {
        name: Effects(runner, tasks, metric, ablate, rank=rank) for name, tasks in splits.items()
    }
    found, curve = greedy(effects["search"], k, direction, screen)
    random = [
        group[: size + 1]
        for group in random_groups(runner.net, k, random_draws, seed)
        for size in range(k)
    ]
    parts = [curve.assign(condition="found", split="search")]
    for split, own in effects.items():
        groups = [found[: size + 1] for size in range(k) if split != "search"]
        if groups or random:
            rows = own.measure(groups + random)
            rows = rows.assign(
                condition=np.where(rows["group"] < len(groups), "found", "random"),
                split=split,
                group=rows["group"] % k,
            )
            parts.append(
                rows.groupby(["condition", "split", "group", "task", "example"], sort=False)
                .mean()
                .reset_index()
            )
    rows = pd.concat(parts, ignore_index=True)
    keys = zip(rows["split"], rows["task"], rows["example"], strict=True)
    rows["example"] = [original.get(key, key[2]) for key in keys]
    rows.insert(0, "n_heads", rows.pop("group") + 1)
    rows = rows[["condition", "split", *rows.columns.drop(["condition", "split"])]]
    final = (
        rows[rows["n_heads"] == k]
        .assign(change=lambda r: r["value"] - r["clean"])
        .groupby(["condition", "split"])["change"]
        .mean()
    )
    name = effects["search"].name
    listed = "; ".join(
        f"{who} heads on the {split.replace('_', '-')} prompts {value:+.3g}"
        for (who, split), value in final.items()
    )
    findings = [f"Found {', '.join(map(str, found))}. Change in {name} with all {k}: {listed}."]
    if held_out is None:
        findings.append(
            "No prompts were held out, so the found group's effect is an upper estimate. Pass "
            "held_out=."
        )
    settings = {
        "metric": name,
        "direction": direction,
        "screen": screen,
        "rank": rank,
        "seed": seed,
        "random_draws": random_draws,
    }
    tasks = [
        task if split == "search" else Task(f"{task.name} (held out)", task)
        for split, own in splits.items()
        for task in own
    ]
    conditions = {"found": effects["search"].condition(found)}
    return record(
        "search",
        rows,
        runner,
        tasks,
        conditions,
        settings,
        tables={"heads": pd.DataFrame(found)},
        findings=findings,
    )


def head_overlap(first: Result, second: Result, *, top: int = 10) -> pd.DataFrame:
    """How many of the top heads two sweeps or searches share, for each size up to `top`.

    Columns: `top, shared, jaccard, heads`, the number `expected` by chance, and the hypergeometric
    `p_value`. Two models must have the same shape, and their heads correspond only if they have a
    common origin, such as a base model and its chat version.
    """
    at_least(1, top=top)
    runs = [result.meta.get("runs", [result.meta])[0]["model"] for result in (first, second)]
    shapes = {(run["n_layers"], run["n_heads"]) for run in runs}
    if len(shapes) > 1:
        raise ValueError(
            f"The models have different layers × heads, {sorted(shapes)}, so no head corresponds "
            "to another."
        )
    total, ours, theirs = runs[0]["n_layers"] * runs[0]["n_heads"], first.heads, second.heads
    records = []
    for size in range(1, min(top, len(ours), len(theirs)) + 1):
        shared = [str(head) for head in ours[:size] if head in theirs[:size]]
        p_value = stats.hypergeom.sf(len(shared) - 1, total, size, size)
        records.append(
            (
                size,
                len(shared),
                len(shared) / (2 * size - len(shared)),
                shared,
                size**2 / total,
                p_value,
            )
        )
    return pd.DataFrame(
        records, columns=["top", "shared", "jaccard", "heads", "expected", "p_value"]
    )


def sweep_rows(effects: Effects, heads: Sequence[Head], screen: int | None) -> pd.DataFrame:
    every = effects.runner.net.heads
    parts = []
    if screen is not None and screen < len(heads):
        guesses = effects.estimate()
        guesses = guesses[guesses["group"].isin([every.index(head) for head in heads])]
        best = shortlist(effects, guesses, screen, abs)
        parts.append(_named(guesses[~guesses["group"].isin(best)], every, estimated=True))
        heads = [every[index] for index in best]
    parts.append(_named(effects.measure([[head] for head in heads]), heads, estimated=False))
    return pd.concat(parts).sort_values(["layer", "head"], kind="stable", ignore_index=True)


def greedy(
    effects: Effects, k: int, direction: str, screen: int | None
) -> tuple[list[Head], pd.DataFrame]:
    """The heads in the order found, and the rows of each round's winner, with `group` as the round."""
    every = effects.runner.net.heads
    if k > len(every):
        raise ValueError(f"Cannot choose {k} heads: the model has {len(every)}.")
    sign = (-1 if effects.metric in ("prob", "logit_diff") else 1) * (
        1 if direction == "damage" else -1
    )
    found: list[Head] = []
    best: list[int] = []
    curve = []
    for size in range(k):
        pool = [head for head in every if head not in found]
        if screen is not None and screen < len(pool):
            guesses = effects.estimate(found)
            guesses = guesses[~guesses["group"].isin([every.index(head) for head in found])]
            best = shortlist(effects, guesses, screen, lambda change: sign * change, found, best)
            pool = [every[index] for index in best]
        rows = effects.measure([[*found, head] for head in pool])
        winner = int((sign * changes(rows)).idxmax())
        found.append(pool[winner])
        curve.append(rows[rows["group"] == winner].assign(group=size))
    return found, pd.concat(curve, ignore_index=True)


def random_groups(net: Network, size: int, draws: int, seed: int) -> list[list[Head]]:
    rng, every = np.random.default_rng(seed), net.heads
    return [[every[index] for index in rng.permutation(len(every))[:size]] for _ in range(draws)]


def _named(rows: pd.DataFrame, heads: Sequence[Head], *, estimated: bool) -> pd.DataFrame:
    labels = pd.DataFrame(
        [(str(head), *head, estimated) for head in heads],
        columns=["condition", "layer", "head", "estimated"],
    )
    return pd.concat(
        [labels.iloc[rows["group"]].set_axis(rows.index), rows.drop(columns="group")], axis=1
    )


def _splits(
    tasks: list[Task], held_out: Any, seed: int
) -> tuple[dict[str, list[Task]], dict[tuple[str, str, int], int]]:
    """The tasks of each split, and for any that were cut in two, each example's index in the whole."""
    if not isinstance(held_out, int | float):
        return {"search": tasks} | (
            {} if held_out is None else {"held_out": as_tasks(held_out)}
        ), {}
    splits: dict[str, list[Task]] = {"search": [], "held_out": []}
    original: dict[tuple[str, str, int], int] = {}
    for task in tasks:
        prompts = sorted({str(example.prompt) for example in task})  # Copies stay together.
        count = round(held_out * len(prompts))
        if not 0 < count < len(prompts):
            raise ValueError(
                f"held_out={held_out} of the {len(prompts)} prompts of {task.name} leaves one side empty."
            )
        kept = {
            prompts[index]
            for index in np.random.default_rng(seed).permutation(len(prompts))[:count]
        }
        for name, side in splits.items():
            indices = [
                i for i, e in enumerate(task) if (str(e.prompt) in kept) == (name == "held_out")
            ]
            side.append(Task(task.name, (task[index] for index in indices)))
            original |= {(name, task.name, place): index for place, index in enumerate(indices)}
    return splits, original
