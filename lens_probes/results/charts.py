"""The plain kinds of figure: curves, dots and maps of heads."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from lens_probes.results.metrics import metric
from lens_probes.results.theme import DASHES, Canvas, colours, error_bars, panels, text, varying


def select(summary: pd.DataFrame, name: str) -> pd.DataFrame:
    """One metric's rows, in the figure's unit."""
    table = summary[summary["metric"] == name].copy()
    if table.empty:
        raise ValueError(
            f"This result has no metric {name!r}. It has {', '.join(summary['metric'].unique())}."
        )
    table[["value", "low", "high"]] *= metric(name).scale
    return table


def curves(
    table: pd.DataFrame,
    x: str,
    titles: tuple[str, str],
    *,
    colour: str,
    dash: str | None = None,
    by: Sequence[str | None] = (),
) -> Canvas:
    """Lines with bands. Columns in `by` make panels where they vary, and the first one always."""
    split = list(dict.fromkeys([column for column in by[:1] if column] + varying(table, by)))
    parts = list(panels(table, split))
    canvas = Canvas([title for title, _ in parts], *titles)
    palette = colours(table[colour])
    dashed = (
        [dash]
        if dash and (dash == "group" or dash in varying(table, [dash])) and dash not in split
        else []
    )
    styles = sorted(table[dash].unique(), reverse=True) if dashed else []
    for panel, (_, part) in enumerate(parts):
        for key, line in part.groupby([colour, *dashed], sort=False):
            style = DASHES[styles.index(key[1]) % len(DASHES)] if dashed else "solid"
            canvas.curve(
                panel, line.sort_values(x), x, ", ".join(map(str, key)), palette[key[0]], style
            )
    if table[x].nunique() <= 13 and x != "sparsity":
        canvas.figure.update_xaxes(dtick=1)
    return canvas


def dots(table: pd.DataFrame, title: str, by: str | None) -> go.Figure:
    """Each condition's level on each task, with error bars."""
    parts = list(panels(table, varying(table, [by, "model"])))
    canvas = Canvas([name for name, _ in parts], "", title)
    palette = colours(table["condition"])
    for panel, (_, part) in enumerate(parts):
        for condition, own in part.groupby("condition", sort=False):
            trace = go.Scatter(
                x=own["task"].map(text).tolist(),
                y=own["value"].tolist(),
                error_y=error_bars(own),
                mode="markers",
                marker={"color": palette[condition], "size": 9},
                offsetgroup=text(condition),
            )
            canvas.add(panel, trace, str(condition))
    canvas.figure.update_xaxes(type="category")
    return canvas.figure.update_layout(scattermode="group", scattergap=0.5, showlegend=True)


def head_map(
    table: pd.DataFrame,
    column: str,
    title: str,
    by: Sequence[str | None] = (),
    *,
    signed: bool = True,
) -> go.Figure:
    """Layer × head. A signed map is centred on zero, and a dot marks a measured head among estimates."""
    parts = list(panels(table, varying(table, [*by, "model"])))
    canvas = Canvas([name for name, _ in parts], "Head", "Layer", share_y=False, height=420)
    for panel, (_, part) in enumerate(parts):
        grid = part.pivot(index="layer", columns="head", values=column)
        trace = go.Heatmap(
            z=grid.to_numpy().tolist(),
            x=grid.columns.tolist(),
            y=grid.index.tolist(),
            coloraxis="coloraxis",
            hovertemplate="L%{y}H%{x}: %{z:.3g}<extra></extra>",
        )
        canvas.add(panel, trace)
        if "estimated" in part and part["estimated"].any():
            exact = part[~part["estimated"]]
            marks = go.Scatter(
                x=exact["head"].tolist(),
                y=exact["layer"].tolist(),
                mode="markers",
                marker={"color": "white", "size": 6, "line_width": 1},
                hoverinfo="skip",
            )
            canvas.add(panel, marks, "measured (the others are estimates)")
        step = 1 if max(grid.shape) <= 16 else 4
        canvas.figure.update_xaxes(
            dtick=step, range=[-0.5, grid.columns.max() + 0.5], **canvas.at(panel)
        )
        canvas.figure.update_yaxes(
            dtick=step, range=[-0.5, grid.index.max() + 0.5], showgrid=False, **canvas.at(panel)
        )
    reach = float(table[column].abs().max()) or 1.0
    scale = (
        {"colorscale": "RdBu_r", "cmin": -reach, "cmax": reach, "cmid": 0}
        if signed
        else {"colorscale": "Blues"}
    )
    bar = {"title": {"text": text(title), "side": "right"}}
    return canvas.figure.update_layout(
        coloraxis=scale | {"colorbar": bar},
        legend={"orientation": "h", "y": 1.0, "yanchor": "bottom", "x": 1, "xanchor": "right"},
        showlegend=True,
    )


def scatter(
    table: pd.DataFrame,
    x: str,
    y: str,
    titles: tuple[str, str],
    *,
    label: str,
    colour: str,
    by: Sequence[str | None] = (),
    named: int = 0,
) -> go.Figure:
    """Points against the diagonal. The `named` farthest from the origin carry their label."""
    parts = list(panels(table, varying(table, [*by, "model"])))
    canvas = Canvas([name for name, _ in parts], *titles, height=420)
    palette = colours(table[colour])
    for panel, (_, part) in enumerate(parts):
        ends = [float(part[[x, y]].min().min()), float(part[[x, y]].max().max())]
        canvas.add(
            panel,
            go.Scatter(
                x=ends,
                y=ends,
                mode="lines",
                line={"color": "#bbbbbb", "width": 1},
                showlegend=False,
                hoverinfo="skip",
            ),
        )
        farthest = (part[x] ** 2 + part[y] ** 2).nlargest(named).index
        for name, own in part.groupby(colour, sort=False):
            labels = own[label].map(text)
            trace = go.Scatter(
                x=own[x].tolist(),
                y=own[y].tolist(),
                hovertext=labels.tolist(),
                text=labels.where(own.index.isin(farthest), "").tolist(),
                mode="markers+text",
                textposition="top center",
                textfont_size=11,
                marker={"color": palette[name], "size": 6, "opacity": 0.7},
                cliponaxis=False,
            )
            canvas.add(panel, trace, str(name))
    return canvas.figure
