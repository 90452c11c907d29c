"""One metric under named interventions."""

from __future__ import annotations

import plotly.graph_objects as go

from lens_probes.results import sweeps
from lens_probes.results.charts import by_task, dots
from lens_probes.results.kind import Kind, Plot
from lens_probes.results.summary import SHARE, effects, share_doubts


def _draw(plot: Plot) -> go.Figure:
    column, title = sweeps.shown(plot)
    if column != "share":
        return by_task(plot)
    table = plot.summary.copy()
    table[["value", "low", "high"]] = table[SHARE]
    return dots(table, "task", title, colour="condition", by=[plot.by, "model"])


KIND = Kind(
    groups=("condition", "task"),
    summarise=effects,
    draw=_draw,
    views=sweeps.views,
    more_views=sweeps.more_views,
    doubts=share_doubts,
    needs_meta=("metric",),
)
