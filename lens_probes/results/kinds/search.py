"""A group of heads that was grown greedily, beside random groups."""

from __future__ import annotations

import plotly.graph_objects as go

from lens_probes.results.charts import curves
from lens_probes.results.kind import Kind, Plot
from lens_probes.results.summary import effects, share_doubts


def _draw(plot: Plot) -> go.Figure:
    titles = ("Number of ablated heads", plot.metric.title)
    return curves(
        plot.table(), "n_heads", titles, colour="condition", dash="split", by=[plot.by, "model"]
    )


KIND = Kind(
    groups=("condition", "split", "n_heads"),
    summarise=effects,
    draw=_draw,
    views=lambda result: [result.meta["metric"]],
    caption="Heads are added one at a time, each the best given those before it.",
    doubts=share_doubts,
    needs_meta=("metric",),
    needs_tables=("heads",),
)
