"""Attention edges, blocked in a window that slides over the layers."""

from __future__ import annotations

from lens_probes.results.charts import by_layer
from lens_probes.results.kind import Kind
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import (
    levels,
)

KIND = Kind(
    groups=("condition", "task", "layer"),
    metrics=built_in("relative_change"),
    summarise=levels,
    draw=lambda plot: by_layer(plot, "Centre of the blocked layers"),
)
