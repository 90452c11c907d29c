"""What sweeps over heads and over layers share: the ranking, the findings and the map by position.

A *cell* is what one condition ablates: a head or a layer, perhaps at one position.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from lens_probes.results import corrections
from lens_probes.results.charts import colour_axis
from lens_probes.results.kind import Measured, Plot
from lens_probes.results.theme import Canvas, panels, text, varying

_CELL = ["layer", "head", "position"]


def ranked(result: Measured, summary: pd.DataFrame) -> pd.DataFrame:
    """From the largest effect of either sign. Measured cells precede estimates."""
    table = summary.assign(order=-summary["delta"].abs())
    by = list(table.filter(["estimated", "order"]))
    return table.sort_values(by, kind="stable", ignore_index=True).drop(columns="order")


def views(result: Measured) -> list[str]:
    return [result.meta["metric"]]


def more_views(summary: pd.DataFrame) -> list[str]:
    return ["share"] if "share" in summary and summary["share"].notna().any() else []


def is_a_distance(result: Measured) -> bool:
    """Whether the metric is a distance from the clean run, which has no sign."""
    return result.meta["metric"] in ("kl", "angle") and not result.meta.get("custom_metric")


def shown(plot: Plot) -> tuple[str, str]:
    """The summary's column that a view shows, and its title."""
    if plot.view == "share" != plot.result.meta["metric"]:
        return "share", f"Share of the effect on {plot.result.meta['metric']}"
    if is_a_distance(plot.result):
        return "delta", plot.metric.title
    return "delta", f"{plot.metric.title}, ablated − clean"


def position_map(plot: Plot, table: pd.DataFrame, y_title: str) -> go.Figure:
    """A heat map of positions against the column `name`, whose values go from the bottom up."""
    column, title = shown(plot)
    tables = panels(table, varying(table, ["model"]))
    height = max(420, 110 + 16 * table["name"].nunique())
    x_title = "Position, with the first example's token"
    canvas = Canvas([name for name, _ in tables], x_title, y_title, share_y=False, height=height)
    for panel, (_, cells) in enumerate(tables):
        grid = cells.pivot(index="name", columns="position", values=column)
        grid = grid.reindex(index=cells["name"].unique(), columns=cells["position"].unique())
        trace = go.Heatmap(
            z=grid.to_numpy().tolist(),
            x=_position_labels(plot.result, cells),
            y=list(map(text, grid.index)),
            coloraxis="coloraxis",
            hovertemplate="%{y} at %{x}: %{z:.3g}<extra></extra>",
        )
        canvas.add(panel, trace)
    canvas.figure.update_xaxes(
        type="category", title_text=x_title if _has_tokens(plot) else "Position"
    )
    canvas.figure.update_yaxes(type="category", dtick=1, showgrid=False)
    axis = colour_axis(table[column], title, signed=not is_a_distance(plot.result))
    return canvas.figure.update_layout(coloraxis=axis)


def findings(result: Measured, summary: pd.DataFrame) -> list[str]:
    measured = _measured(ranked(result, summary))
    top = measured.head(5)
    changes = [f"{delta:+.3g}" for delta in top["delta"]]
    if more_views(summary):
        shares = zip(changes, top["share"], strict=True)
        changes = [f"{change}, {share:.0%} of the effect" for change, share in shares]
    listed = ", ".join(
        f"{name} ({change})" for name, change in zip(names(top), changes, strict=True)
    )
    return [
        f"The largest changes in {result.meta['metric']}: {listed}.",
        _survivors(result, measured, len(summary)),
    ]


def names(cells: pd.DataFrame) -> np.ndarray:
    """Such as "L9H1", "layer 8" or "L9H1 at position 12"."""
    layers = cells["layer"].astype(str)
    labels = (
        "L" + layers + "H" + cells["head"].astype(str) if "head" in cells else "layer " + layers
    )
    if "position" in cells:
        is_index = pd.api.types.is_integer_dtype(cells["position"])
        labels += (" at position " if is_index else " at ") + cells["position"].astype(str)
    return labels.to_numpy()


def _survivors(result: Measured, cells: pd.DataFrame, n_tests: int) -> str:
    """What is left after a correction for the number of cells, those that a screen passed over too."""
    rows, keys = _measured(result.rows), list(cells.filter(_CELL))
    order, labels = cells.set_index(keys).index, names(cells)
    noun = "cell" if "position" in keys else keys[-1]
    if "n_prompts" in rows:
        return f"The angle is one number for all prompts, so no {noun} is tested against noise."
    opening = f"After a correction for the number of {noun}s ({n_tests}),"
    if is_a_distance(result):  # Any edit changes something, so a test against zero says nothing.
        if len(order) == 1:
            return f"Only one {noun} was measured, so there is none to compare it with."
        below = corrections.clearly_below_the_largest(rows, keys, n_tests).loc[order]
        rivals = labels[1:][~below.to_numpy()[1:]]
        if not len(rivals):
            return f"{opening} {labels[0]} clearly matters more than every other measured {noun}."
        return (
            f"{opening} {labels[0]} is not clearly ahead of {len(rivals)} of the other measured "
            f"{noun}s ({_first_few(rivals)}), so these examples do not settle which matters most."
        )
    clear = labels[corrections.clear_of_zero(rows, keys, n_tests).loc[order].to_numpy()]
    if not len(clear):
        return f"{opening} no change is clearly other than zero, so the ranking may be noise."
    return (
        f"{opening} the change is more than noise for {len(clear)} of them ({_first_few(clear)}). "
        "These examples show no effect of any other."
    )


def _measured(table: pd.DataFrame) -> pd.DataFrame:
    return table[~table["estimated"]] if "estimated" in table else table


def _first_few(labels: np.ndarray) -> str:
    return ", ".join(labels[:5]) + (", …" if len(labels) > 5 else "")


def _has_tokens(plot: Plot) -> bool:
    return bool(plot.result.tables["positions"]["token"].any())


def _position_labels(result: Measured, cells: pd.DataFrame) -> list[str]:
    keys = list(cells.filter(["model", "position"]))
    known = result.tables["positions"].drop_duplicates(keys)
    positions = cells[keys].drop_duplicates().merge(known, how="left")
    return [
        text(f"{row.position}: {row.token.strip(' ')}" if row.token else row.position)
        for row in positions.itertuples()
    ]
