"""Some heads' attention from each token of one prompt to each earlier one."""

from __future__ import annotations

import pandas as pd
import plotly.graph_objects as go

from lens_probes.results import sweeps
from lens_probes.results.charts import colour_axis
from lens_probes.results.kind import Kind, Measured, Plot
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import levels
from lens_probes.results.theme import Canvas, panels, text, varying

_MOST_LABELS = 64


def _draw(plot: Plot) -> go.Figure:
    rows = plot.result.rows.assign(name=sweeps.names(plot.result.rows))
    tables = panels(rows, ["name", *varying(rows, ["condition", "model"])])
    height = 200 + 14 * min(rows["query"].nunique(), _MOST_LABELS)
    titles = [title for title, _ in tables]
    canvas = Canvas(titles, "Key (attended to)", "Query (attends)", height=height, share_y=False)
    for panel, (_, table) in enumerate(tables):
        grid = table.pivot(index="query", columns="key", values="weight")
        tokens = table.drop_duplicates("query")["query_token"]
        labels = [text(f"{position}: {token.strip(' ')}") for position, token in enumerate(tokens)]
        trace = go.Heatmap(
            z=grid.to_numpy().tolist(),
            x=labels,
            y=labels,
            coloraxis="coloraxis",
            hoverongaps=False,
            hovertemplate="%{y} → %{x}: %{z:.2f}<extra></extra>",
        )
        canvas.add(panel, trace)
    ticks = {"type": "category", "tickfont_size": 10, "showgrid": False}
    canvas.figure.update_xaxes(tickangle=-60, **ticks).update_yaxes(autorange="reversed", **ticks)
    axis = colour_axis(rows["weight"], plot.metric.title, signed=False)
    return canvas.figure.update_layout(coloraxis=axis | {"cmin": 0, "cmax": 1})


def _last_query(result: Measured, summary: pd.DataFrame) -> pd.DataFrame:
    rows = result.rows.drop(columns=["task", "example", "cluster"], errors="ignore")
    return rows[rows["query"] == rows["query"].max()].nlargest(16, "weight")


KIND = Kind(
    groups=("condition", "layer", "head", "key"),
    metrics=built_in("weight"),
    summarise=levels,
    draw=_draw,
    headline=_last_query,
    caption="Each row shows where one token's attention goes.",
)
