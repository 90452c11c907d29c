"""The top token at each layer and position of one prompt."""

from __future__ import annotations

import pandas as pd
import plotly.graph_objects as go

from lens_probes.results.kind import Kind, Measured, Plot
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import (
    levels,
)
from lens_probes.results.theme import Canvas, panels, text, varying


def _draw(plot: Plot) -> go.Figure:
    rows = plot.result.rows
    tables = panels(rows, varying(rows, ["model", "condition"]))
    canvas = Canvas(
        [title for title, _ in tables],
        "Input token",
        "Layer",
        columns=1,
        height=120 + 24 * rows["layer"].nunique(),
        share_y=False,
    )
    for panel, (_, table) in enumerate(tables):
        grid = table.pivot(index="layer", columns="position")
        trace = go.Heatmap(
            z=grid["prob"].to_numpy().tolist(),
            text=grid["top_token"].map(text).to_numpy().tolist(),
            texttemplate="%{text}",
            textfont_size=11 if grid["prob"].shape[1] <= 16 else None,
            coloraxis="coloraxis",
            hovertemplate="layer %{y}: %{text} (%{z:.2f})<extra></extra>",
        )
        canvas.add(panel, trace)
        labels = grid["token"].iloc[0].map(text).tolist()
        canvas.figure.update_xaxes(
            tickvals=list(range(len(labels))), ticktext=labels, **canvas.at(panel)
        )
    bar = {"title": {"text": "Probability of the top token", "side": "right"}}
    canvas.figure.update_yaxes(dtick=1, showgrid=False)
    return canvas.figure.update_layout(
        coloraxis={"colorscale": "Blues", "cmin": 0, "cmax": 1, "colorbar": bar}
    )


def _last_position(result: Measured, summary: pd.DataFrame) -> pd.DataFrame:
    rows = result.rows
    return rows[rows["position"] == rows["position"].max()].drop(columns=["task", "example"])


KIND = Kind(
    groups=("condition", "layer"),
    metrics=built_in("prob"),
    summarise=levels,
    draw=_draw,
    headline=_last_position,
    caption="The top prediction of each layer at each position.",
)
