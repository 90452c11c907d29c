"""Perplexity on running text."""

from __future__ import annotations

from lens_probes.results.charts import by_task
from lens_probes.results.kind import Kind
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import (
    perplexities,
)

KIND = Kind(
    groups=("condition", "task"),
    metrics=built_in("perplexity"),
    summarise=lambda result, groups, metrics: perplexities(result.rows, groups),
    draw=by_task,
)
