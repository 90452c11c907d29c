"""Ablated heads against pruning, after Figure 6b of Zhou et al."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd
import plotly.graph_objects as go

from lens_probes.results.charts import select
from lens_probes.results.theme import GREY, Canvas, colours, error_bars, panels, varying

if TYPE_CHECKING:
    from lens_probes.results.result import Result

OPERATIONS = {"scale": "Scaling Operation", "mean": "Mean Operation"}
SITES = {"q": "Undifferentiated Attention", "z": "Scaling Contribution"}
_LEVELS = {
    "clean": "Intact model",
    "wanda": "Wanda",
    "sparsegpt": "SparseGPT",
    "magnitude": "Magnitude",
}


def draw(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    table = select(summary, name)
    if by != "task" and "average" in set(table["task"]):
        table = table[table["task"] == "average"]
    parts = list(panels(table, varying(table, ["model", "task"])))
    titles = [
        f"{title}: {operation}" if title else operation
        for title, _ in parts
        for operation in OPERATIONS.values()
    ]
    canvas = Canvas(
        titles, "Number of ablated heads", f"Mean zero-shot score ({name}, %)", height=440
    )
    palette = colours(table["series"])
    most = int(table["n_heads"].max())
    span = [0.6, most + 0.5 + 0.15 * table.loc[table["operation"].isna(), "series"].nunique()]
    for row, (_, part) in enumerate(parts):
        chance = result.tables["chance"]
        if "model" in chance:
            chance = chance[chance["model"].isin(part["model"])]
        own = chance[chance["task"].isin(part["task"])]
        for column, operation in enumerate(OPERATIONS):
            panel = 2 * row + column
            _levels(canvas, panel, part[part["operation"].isna()], span, palette)
            _heads(canvas, panel, part[part["operation"] == operation], palette)
            canvas.level(
                panel, 100 * (own if len(own) else chance)["chance"].mean(), span, "Chance"
            )
    canvas.figure.update_xaxes(tickvals=list(range(1, most + 1)), range=span)
    return canvas.figure.update_layout(
        legend={"orientation": "h", "y": -0.17 / len(parts), "yanchor": "top"},
        height=canvas.figure.layout.height + 80,
    )


def _levels(
    canvas: Canvas, panel: int, table: pd.DataFrame, span: list[float], palette: dict[str, str]
) -> None:
    """A line for each whole-model condition. Their intervals stand side by side at its right end."""
    for place, (series, own) in enumerate(table.groupby("series", sort=False)):
        name, colour = _LEVELS.get(str(series), str(series)), palette[str(series)]
        dash = "dash" if series == "clean" else "solid"
        canvas.level(panel, own["value"].iloc[0], span, name, dash, colour)
        if series == "wanda":  # It often ties with SparseGPT, which is drawn over it.
            canvas.figure.data[-1].line.width = 4
        end = go.Scatter(
            x=[span[1] - 0.15 * (place + 1)],
            y=own["value"].tolist(),
            error_y=error_bars(own),
            mode="markers",
            marker={"color": colour, "symbol": "square"},
        )
        canvas.add(panel, end, name)


def _heads(canvas: Canvas, panel: int, table: pd.DataFrame, palette: dict[str, str]) -> None:
    random = table[table["series"] == "random"].groupby("n_heads")["value"].agg(["min", "max"])
    if len(random):
        name = "Random heads (range of draws)"
        canvas.band(panel, random.index, random["min"], random["max"], GREY, name, listed=True)
    lines = table[table["series"] != "random"].groupby(["series", "site"], sort=False)
    for place, ((series, site), line) in enumerate(lines):
        name, dash = f"{series}: {SITES[site]}", "solid" if site == "q" else "dot"
        shift = (place - (len(lines) - 1) / 2) * min(0.07, 0.4 / len(lines))  # Keeps bars apart.
        canvas.curve(panel, line, "n_heads", name, palette[series], dash, bars=True)
        canvas.figure.data[-1].update(
            x=(line["n_heads"] + shift).tolist(),
            xhoverformat=".0f",
            marker={"symbol": "circle" if site == "q" else "diamond-open", "size": 8},
        )
