"""The figures of the pathway study."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from lens_probes.results.charts import curves, scatter, select
from lens_probes.results.metrics import metric
from lens_probes.results.summary import means
from lens_probes.results.theme import GREY, Canvas, colours, panels, varying

if TYPE_CHECKING:
    from lens_probes.results.result import Result

SMALLEST_GROUP = 5  # A smaller group leaves a gap in its line.
_GAPS = {
    "probe_delta_p_gap": "ΔP gap, Q − A (percentage points)",
    "accuracy_gap": "Accuracy gap, Q − A (percentage points)",
    "idk_rate_gap": "I-don't-know gap, Q − A (percentage points)",
}


def views(result: Result) -> list[str]:
    popular = ["log_popularity"] * bool(result.rows["log_popularity"].notna().any())
    saliency = ["saliency"] * bool(result.tables["samples"]["saliency"].notna().any())
    return [
        "probe_delta_p",
        "accuracy",
        "idk_rate",
        *popular,
        *_GAPS,
        "auroc",
        "flip_rate",
        "scatter",
        *saliency,
    ]


def draw(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    if name in _GAPS:
        return _gaps(result.tables["gaps"], name)
    titles = ("Layer", metric(name).title)
    if name in ("auroc", "flip_rate"):
        table, colour = result.tables["auroc"], "detector"
        if name == "flip_rate":
            rows, colour = result.rows, "condition"
            groups = [key for key in ("model", "task", "condition", "layer") if key in rows]
            table = select(means(rows, groups, name, rows["flipped"]), name)
        split = [by if by in table else None, "model", "task"]
        return curves(table, "layer", titles, colour=colour, by=split).figure
    samples = result.tables["samples"]
    if name == "scatter":
        samples = samples.assign(
            label=samples["question"] + " → " + samples["answer"],
            truth=np.where(samples["correct"], "right", "hallucinated"),
        )
        titles = ("P(hallucinated), clean", "P(hallucinated), under knockout")
        return scatter(
            samples, "p_clean", "p_knockout", titles, label="label", colour="truth", by=["task"]
        )
    if name == "saliency":
        return _saliency(samples)
    table = select(summary, name)
    if by != "condition":
        table = table[table["condition"] == "knockout"]
    keys = [column for column in ("model", "condition", "task") if column in table]
    grid = (
        table[[*keys, "layer"]]
        .drop_duplicates()
        .merge(pd.DataFrame({"group": ["Q-anchored", "A-anchored"]}), how="cross")
    )
    table = grid.merge(table, how="left")
    table.loc[~(table["n"] >= SMALLEST_GROUP), ["value", "low", "high"]] = np.nan
    table["n"] = table["n"].fillna(0)
    first = by or ("model" if "model" in table else None)
    return curves(table, "layer", titles, colour="task", dash="group", by=[first, "model"]).figure


def _gaps(gaps: pd.DataFrame, name: str) -> go.Figure:
    table = gaps[gaps["metric"] == name.removesuffix("_gap")]
    parts = list(panels(table, varying(table, ["model", "task"])))
    canvas = Canvas([title for title, _ in parts], "Layer", _GAPS[name])
    palette = colours(table["task"])
    for panel, (_, part) in enumerate(parts):
        canvas.band(
            panel,
            part["layer"],
            part["null_low"],
            part["null_high"],
            GREY,
            "shuffled knockout outputs (95 %)",
            listed=True,
        )
        task = part["task"].iloc[0]
        observed = go.Scatter(
            x=part["layer"].tolist(),
            y=part["gap"].tolist(),
            mode="lines+markers",
            line_color=palette[task],
            marker_size=5,
        )
        canvas.add(panel, observed, f"{task}, observed")
        shifted = go.Scatter(
            x=part["layer"].tolist(),
            y=part["mean_shift_gap"].tolist(),
            mode="lines+markers",
            line={"color": "black", "dash": "dot", "width": 1},
            marker_size=3,
        )
        canvas.add(panel, shifted, "mean shift alone")
    return canvas.figure


def _saliency(samples: pd.DataFrame) -> go.Figure:
    parts = list(panels(samples, varying(samples, ["model", "task"])))
    canvas = Canvas(
        [title for title, _ in parts], "Saliency of answer → key attention (log₁₀)", "Density"
    )
    palette = colours(samples["group"])
    for panel, (_, part) in enumerate(parts):
        for group, own in part[part["saliency"] > 0].groupby("group"):
            trace = go.Histogram(
                x=np.log10(own["saliency"]).tolist(),
                histnorm="probability density",
                marker_color=palette[group],
                opacity=0.55,
                bingroup=str(panel),
            )
            canvas.add(panel, trace, str(group))
    return canvas.figure.update_layout(barmode="overlay")
