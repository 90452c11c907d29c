"""How well each layer's probe tells the two labels apart."""

from __future__ import annotations

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from lens_probes.results.charts import curves
from lens_probes.results.kind import Kind, Measured, Plot
from lens_probes.results.metrics import Metric, built_in
from lens_probes.results.summary import (
    DETECTORS,
    LEVEL,
    aurocs,
    means,
)
from lens_probes.results.theme import (
    Canvas,
    colours,
    panel_columns,
    panels,
)

_PREDICTION = Metric("p_probe", "p_probe", "Mean probability of label 1 (0–1)")


def _mean_predictions(result: Measured) -> pd.DataFrame:
    """Each layer's mean output. Without labels, probes have nothing else to show."""
    groups = list(result.rows.filter(["model", "task", "layer"]))
    return means(result.rows, groups, _PREDICTION)[[*groups, *LEVEL]]


def _draw(plot: Plot) -> go.Figure:
    if plot.view == "p_probe":
        table = _mean_predictions(plot.result).assign(detector="probe")
        titles = ("Layer", _PREDICTION.title)
        return curves(table, "layer", titles, colour="detector", by=[plot.by, "model", "task"])
    tables = panels(plot.summary, panel_columns(plot.summary, [plot.by, "model", "task"]))
    canvas = Canvas([title for title, _ in tables], "Layer", plot.metric.title)
    palette = colours(plot.summary["detector"])
    for panel, (_, table) in enumerate(tables):
        for detector, line in table.groupby("detector", sort=False):
            name, colour = str(detector), palette[detector]
            if detector in ("probe", "shuffled labels"):
                canvas.curve(panel, line, "layer", name, colour)
            else:  # A baseline reads no layer, so its line is flat.
                flat = line.assign(low=np.nan, high=np.nan)
                canvas.curve(panel, flat, "layer", name, colour, "dash", markers=False)
        canvas.level(panel, 0.5, [table["layer"].min(), table["layer"].max()], "chance")
    return canvas.figure.update_xaxes(dtick=1 + int(plot.summary["layer"].max()) // 13)


def _headline(result: Measured, summary: pd.DataFrame) -> pd.DataFrame:
    return summary if "label" in result.rows else _mean_predictions(result)


KIND = Kind(
    groups=("task", "layer"),
    metrics=built_in("auroc"),
    summarise=lambda result, groups, metrics: aurocs(result.rows, groups, DETECTORS),
    draw=_draw,
    views=lambda result: ["auroc" if "label" in result.rows else "p_probe"],
    headline=_headline,
)
