"""From rows to levels and paired differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lens_probes.results.intervals import auroc, student, wilson
from lens_probes.results.metrics import metric

if TYPE_CHECKING:
    from lens_probes.results.result import Result

LEVEL = ["metric", "value", "low", "high", "n"]
DELTA = ["delta", "delta_low", "delta_high"]
DETECTORS = {
    "probe": "p_probe",
    "shuffled labels": "p_shuffled",
    "log-prob mean": "log_prob_mean",
    "log-prob min": "log_prob_min",
    "log-prob max": "log_prob_max",
    "P(True)": "p_true",
}


def means(
    rows: pd.DataFrame,
    groups: Sequence[str],
    name: str,
    values: pd.Series,
    clean: pd.Series | None = None,
) -> pd.DataFrame:
    """One metric's mean in each group, and its paired difference from `clean`."""
    spec = metric(name)
    frame = rows[list(groups)].assign(level=values.astype(float))
    frame["change"] = np.nan if clean is None else frame["level"] - clean.astype(float)
    grouped = frame.dropna(subset="level").groupby(list(groups), sort=False, dropna=False)
    table = grouped.agg(
        value=("level", "mean"),
        n=("level", "size"),
        error=("level", "sem"),
        delta=("change", "mean"),
        delta_error=("change", "sem"),
    ).reset_index()
    low, high = (
        wilson(table["value"], table["n"])
        if spec.share
        else student(table["value"], table["error"], table["n"])
    )
    table["delta_low"], table["delta_high"] = student(
        table["delta"], table["delta_error"], table["n"]
    )
    return table.assign(
        metric=name, low=np.maximum(low, np.minimum(spec.floor, table["value"])), high=high
    )


def against_clean(rows: pd.DataFrame, groups: Sequence[str], names: Sequence[str]) -> pd.DataFrame:
    """Each metric that the rows hold, paired example by example with the condition "clean"."""
    keys = [key for key in ("model", "task", "example", "layer") if key in rows]
    keys += ["site"] if "layer" in rows and "site" in rows else []
    clean = (
        rows[keys]
        .merge(rows[rows["condition"] == "clean"], on=keys, how="left", validate="m:1")
        .set_axis(rows.index)
    )
    present = [name for name in names if metric(name).column in rows]
    if not present:
        raise KeyError(metric(names[0]).column)
    tables = [
        means(rows, groups, name, rows[metric(name).column], clean[metric(name).column])
        for name in present
    ]
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def with_average(table: pd.DataFrame, groups: Sequence[str]) -> pd.DataFrame:
    """Add the unweighted mean of k tasks, with the standard error √(Σ se²) / k, as task "average"."""
    if table["task"].nunique() < 2:
        return table
    keys = [*(g for g in groups if g != "task"), "metric"]
    # Only averages of the same tasks can be compared.
    every = (
        table.groupby("model")["task"].transform("nunique")
        if "model" in table
        else table["task"].nunique()
    )
    complete = table.groupby(keys, dropna=False)["task"].transform("nunique") == every
    grouped = table[complete].groupby(keys, sort=False, dropna=False)

    def pooled(errors: pd.Series) -> float:
        return float(np.sqrt((errors**2).sum(skipna=False)) / len(errors))

    mean = grouped.agg(
        value=("value", "mean"),
        n=("n", "sum"),
        low=("low", "mean"),
        high=("high", "mean"),
        error=("error", pooled),
        delta=("delta", "mean"),
        delta_error=("delta_error", pooled),
    ).reset_index()
    mean["delta"] = mean["delta"].round(14) + 0.0  # Gains and losses that cancel leave 1e-18.
    low, high = student(mean["value"], mean["error"], mean["n"])
    flat = mean["error"] == 0  # Every task is at 0 or 1, where only Wilson's bounds have a width.
    low, high = low.mask(flat, mean["low"]), high.mask(flat, mean["high"])
    mean["delta_low"], mean["delta_high"] = student(mean["delta"], mean["delta_error"], mean["n"])
    mean = mean.assign(task="average", low=low.clip(lower=0), high=high.clip(upper=1))
    return pd.concat([table, mean], ignore_index=True)


def perplexities(rows: pd.DataFrame, groups: Sequence[str]) -> pd.DataFrame:
    """Intervals are taken on the windows' losses, and then exponentiated."""
    table = against_clean(rows, groups, ["perplexity"])
    clean = np.exp(table["value"] - table["delta"])
    table[DELTA] = np.expm1(table[DELTA]).mul(clean, axis=0)
    table[["value", "low", "high"]] = np.exp(table[["value", "low", "high"]])
    return table


def aurocs(rows: pd.DataFrame, groups: Sequence[str], detectors: dict[str, str]) -> pd.DataFrame:
    """How well each detector's score finds label 1. The baselines measure confidence, so they are negated."""
    records = []
    for key, part in rows.groupby(list(groups), sort=False, dropna=False):
        for name, column in detectors.items():
            truth = "label_shuffled" if name == "shuffled labels" else "label"
            if truth in part and column in part and part[column].notna().all():
                sign = -1 if column.startswith("log_prob") or column == "p_true" else 1
                records.append(
                    (*key, name, "auroc", *auroc(part[truth], sign * part[column]), len(part))
                )
    return pd.DataFrame(records, columns=[*groups, "detector", *LEVEL])


def _paired(*names: str) -> Callable[[Result, list[str]], pd.DataFrame]:
    return lambda result, groups: against_clean(result.rows, groups, names)


def _levels(*names: str) -> Callable[[Result, list[str]], pd.DataFrame]:
    def summarise(result: Result, groups: list[str]) -> pd.DataFrame:
        rows = result.rows
        tables = [means(rows, groups, name, rows[metric(name).column]) for name in names]
        return pd.concat([table for table in tables if len(table)], ignore_index=True).drop(
            columns=DELTA
        )

    return summarise


def _scores(result: Result, groups: list[str]) -> pd.DataFrame:
    table = with_average(against_clean(result.rows, groups, ["acc", "acc_norm"]), groups)
    if "perplexity" in result.tables:
        return pd.concat(
            [table, perplexities(result.tables["perplexity"], groups)], ignore_index=True
        )
    return table


def _effects(result: Result, groups: list[str]) -> pd.DataFrame:
    rows, name = result.rows, result.meta["metric"]
    table = means(rows, groups, name, rows["value"], rows["clean"])
    if name == "angle":  # A property of the whole set, whose interval was resampled at the time.
        own = rows.groupby(groups, sort=False, dropna=False).agg(
            {"low": "mean", "high": "mean", "n_prompts": "max"}
        )
        table[["low", "high"]] = table[["delta_low", "delta_high"]] = own[
            ["low", "high"]
        ].to_numpy()
        table["n"] = own["n_prompts"].to_numpy()
    return table


_LENS = _paired("accuracy", "top_k_accuracy", "prob", "rank", "logit_diff", "delta_p", "kl")

# For each kind of result: the grouping columns, and how to summarise a group.
SUMMARIES: dict[str, tuple[list[str], Callable[[Result, list[str]], pd.DataFrame]]] = {
    "lens": (["condition", "task", "layer", "site"], _LENS),
    "tokens": (["condition", "layer"], _levels("prob")),
    "evaluate": (["condition", "task"], _scores),
    "perplexity": (["condition", "task"], lambda result, groups: perplexities(result.rows, groups)),
    "generate": (["condition", "task"], _paired("accuracy", "idk_rate")),
    "sweep": (["layer", "head", "estimated"], _effects),
    "search": (["condition", "split", "n_heads"], _effects),
    "compare": (
        ["condition", "series", "operation", "site", "n_heads", "share_changed", "task"],
        _scores,
    ),
    "sparsity": (["condition", "method", "sparsity", "task"], _scores),
    "inside": (["condition", "task", "layer", "site"], _LENS),
    "attribution": (["component", "layer", "head"], _levels("direct_effect", "ablation_effect")),
    "knockout": (["condition", "task", "layer"], _levels("relative_change")),
    "probes": (["task", "layer"], lambda result, groups: aurocs(result.rows, groups, DETECTORS)),
    "pathways": (
        ["condition", "task", "layer", "group"],
        _levels("probe_delta_p", "accuracy", "idk_rate", "flip_rate", "log_popularity"),
    ),
}


def summarise(result: Result) -> pd.DataFrame:
    groups, function = SUMMARIES[result.kind]
    groups = ["model"] * ("model" in result.rows) + groups
    try:
        table = function(result, groups)
    except KeyError as error:
        raise ValueError(
            f"These are not the rows of a result of {result.kind}: a column is missing ({error})."
        ) from error
    return table[[column for column in (*groups, "detector", *LEVEL, *DELTA) if column in table]]
