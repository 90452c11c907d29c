"""The effect of ablating each head alone."""

from __future__ import annotations

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from lens_probes.results import corrections
from lens_probes.results.charts import head_map
from lens_probes.results.kind import Kind, Measured, Plot
from lens_probes.results.summary import (
    effects,
)


def ranked(result: Measured, summary: pd.DataFrame) -> pd.DataFrame:
    """From the largest effect of either sign. Measured heads precede estimates."""
    table = summary.assign(order=-summary["delta"].abs())
    table = table.sort_values(["estimated", "order"], kind="stable", ignore_index=True)
    return table.drop(columns="order")


def _is_a_distance(result: Measured) -> bool:
    """Whether the metric is a distance from the clean run, which has no sign."""
    return result.meta["metric"] in ("kl", "angle") and not result.meta.get("custom_metric")


def _draw(plot: Plot) -> go.Figure:
    if _is_a_distance(plot.result):
        return head_map(plot.summary, "delta", plot.metric.title, signed=False)
    return head_map(plot.summary, "delta", f"{plot.metric.title}, ablated − clean")


def _findings(result: Measured, summary: pd.DataFrame) -> list[str]:
    top = ranked(result, summary).query("not estimated").head(5)
    listed = ", ".join(f"L{row.layer}H{row.head} ({row.delta:+.3g})" for row in top.itertuples())
    return [
        f"The largest changes in {result.meta['metric']}: {listed}.",
        _survivors(result, summary),
    ]


def _survivors(result: Measured, summary: pd.DataFrame) -> str:
    """What is left after a correction for the number of heads, those that a screen passed over too."""
    measured, n_heads = result.rows[~result.rows["estimated"]], len(summary)
    order = ranked(result, summary).query("not estimated").set_index(["layer", "head"]).index
    names = np.array([f"L{layer}H{head}" for layer, head in order])
    if "n_prompts" in measured:
        return "The angle is one number for all prompts, so no head is tested against noise."
    opening = f"After a correction for the number of heads ({n_heads}),"
    if _is_a_distance(result):  # Any head changes something, so a test against zero says nothing.
        if len(order) == 1:
            return "Only one head was measured, so there is none to compare it with."
        below = corrections.clearly_below_the_largest(measured, ["layer", "head"], n_heads)[order]
        rivals = names[1:][~below.to_numpy()[1:]]
        if not len(rivals):
            return f"{opening} {names[0]} clearly matters more than every other measured head."
        return (
            f"{opening} {names[0]} is not clearly ahead of {len(rivals)} of the other measured "
            f"heads ({_first_few(rivals)}), so these examples do not settle which matters most."
        )
    clear = names[corrections.clear_of_zero(measured, ["layer", "head"], n_heads)[order].to_numpy()]
    if not len(clear):
        return f"{opening} no change is clearly other than zero, so the ranking may be noise."
    return (
        f"{opening} the change is more than noise for {len(clear)} of them ({_first_few(clear)}). "
        "These examples show no effect of any other."
    )


def _first_few(names: np.ndarray) -> str:
    return ", ".join(names[:5]) + (", …" if len(names) > 5 else "")


KIND = Kind(
    groups=("layer", "head", "estimated"),
    summarise=effects,
    draw=_draw,
    views=lambda result: [result.meta["metric"]],
    headline=ranked,
    headline_rows=16,
    caption="Each head is ablated alone.",
    findings=_findings,
    needs_meta=("metric",),
)
