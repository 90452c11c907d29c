"""The effect of ablating each head alone."""

from __future__ import annotations

import pandas as pd
import plotly.graph_objects as go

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


def _draw(plot: Plot) -> go.Figure:
    if plot.view in ("kl", "angle"):  # Distances from the clean run, which have no sign.
        return head_map(plot.summary, "delta", plot.metric.title, signed=False)
    return head_map(plot.summary, "delta", f"{plot.metric.title}, ablated − clean")


def _findings(result: Measured, summary: pd.DataFrame) -> list[str]:
    top = ranked(result, summary).query("not estimated").head(5)
    listed = ", ".join(f"L{row.layer}H{row.head} ({row.delta:+.3g})" for row in top.itertuples())
    return [f"The largest changes in {result.meta['metric']}: {listed}."]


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
