"""The attention that heads pay to named spans."""

from __future__ import annotations

import pandas as pd
import plotly.graph_objects as go

from lens_probes.results import sweeps
from lens_probes.results.charts import dots, head_map
from lens_probes.results.kind import Kind, Measured, Plot
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import paired

_MOST_HEADS_AS_DOTS = 12


def _draw(plot: Plot) -> go.Figure:
    table = plot.table()
    table["name"] = sweeps.names(table)
    if table["name"].nunique() > _MOST_HEADS_AS_DOTS:
        return head_map(
            table, "value", plot.metric.title, ["key", "condition", "task"], signed=False
        )
    colour, other = ("condition", "key") if plot.by == "key" else ("key", "condition")
    return dots(table, "name", plot.metric.title, colour=colour, by=[other, "model", "task"])


def _on_spans(result: Measured, summary: pd.DataFrame) -> pd.DataFrame:
    """The heaviest weights on spans, or on the built-in keys if there are no spans."""
    is_span = ~summary["key"].isin(["bos", "other"])
    table = summary[is_span] if is_span.any() else summary
    return table.sort_values("value", ascending=False, kind="stable")


def _findings(result: Measured, summary: pd.DataFrame) -> list[str]:
    findings = []
    clean = _on_spans(result, summary).query("condition == 'clean'")
    for (task, key), heads in clean.groupby(["task", "key"], sort=False):
        top = zip(sweeps.names(heads)[:5], heads["value"], strict=False)
        listed = ", ".join(f"{name} ({weight:.2f})" for name, weight in top)
        findings.append(f"{task}: the most attention to {key!r} comes from {listed}.")
    return findings


KIND = Kind(
    groups=("condition", "task", "layer", "head", "key"),
    metrics=built_in("weight"),
    summarise=paired,
    draw=_draw,
    headline=_on_spans,
    headline_rows=16,
    caption="The attention to each span, summed over its tokens. Spans can overlap.",
    findings=_findings,
)
