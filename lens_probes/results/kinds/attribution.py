"""What each head and MLP writes toward the answer, against what is lost without it."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go

from lens_probes.results.charts import head_map, scatter
from lens_probes.results.kind import Kind, Plot
from lens_probes.results.metrics import METRICS, built_in
from lens_probes.results.summary import (
    levels,
)


def _draw(plot: Plot) -> go.Figure:
    if plot.view != "both":
        return head_map(plot.table().dropna(subset="head"), "value", plot.metric.title)
    keys = list(plot.summary.filter(["model", "component"]))
    table = plot.summary.pivot(index=keys, columns="metric", values="value").reset_index()
    table["type"] = np.where(table["component"].str.contains("MLP"), "MLP", "head")
    return scatter(
        table,
        "direct_effect",
        "ablation_effect",
        (METRICS["direct_effect"].title, METRICS["ablation_effect"].title),
        label="component",
        colour="type",
        n_labelled=8,
    )


KIND = Kind(
    groups=("component", "layer", "head"),
    metrics=built_in("direct_effect", "ablation_effect"),
    summarise=levels,
    draw=_draw,
    views=lambda result: ["both", "direct_effect", "ablation_effect"],
    caption=(
        "A component whose direct effect exceeds its ablation effect is being repaired by later "
        "ones."
    ),
)
