"""Accuracy and perplexity as more and more weights are pruned."""

from __future__ import annotations

import pandas as pd
import plotly.graph_objects as go

from lens_probes.results import draws
from lens_probes.results.charts import curves
from lens_probes.results.kind import Kind, Measured, Plot
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import (
    average_if_any,
    task_scores,
)
from lens_probes.results.theme import Canvas


def _draw(plot: Plot) -> go.Figure:
    table = plot.table() if plot.by == "task" else average_if_any(plot.table())
    dense, pruned = table[table["condition"] == "clean"], table[table["condition"] != "clean"]
    # Each method's curve starts at the dense model.
    starts = [dense.assign(method=method) for method in pruned["method"].unique()]
    table = pd.concat([*starts, pruned])
    table["sparsity"] *= 100
    titles = ("Sparsity (%)", plot.metric.title)

    def mark_draws(canvas: Canvas, panel: int, line: pd.DataFrame, colour: str) -> None:
        points = draws.of_points(plot, line)
        draws.mark(canvas, panel, points["sparsity"].tolist(), points["value"].tolist(), colour)

    by = [plot.by, "model", "task"]
    figure = curves(table, "sparsity", titles, colour="method", by=by, decorate=mark_draws)
    return figure.update_yaxes(type="log") if plot.view == "perplexity" else figure


def _headline(result: Measured, summary: pd.DataFrame) -> pd.DataFrame:
    is_average = summary["task"] == "average"
    if not is_average.any():
        return summary
    return summary[is_average | (summary["metric"] == "perplexity")]


KIND = Kind(
    groups=("condition", "method", "sparsity", "task"),
    metrics=built_in("acc", "acc_norm"),
    summarise=task_scores,
    draw=_draw,
    views=lambda result: ["acc", "perplexity"] if "perplexity" in result.tables else ["acc"],
    headline=_headline,
)
