"""Accuracy on multiple-choice tasks."""

from __future__ import annotations

from lens_probes.results.charts import by_task
from lens_probes.results.kind import Kind
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import (
    task_scores,
)

KIND = Kind(
    groups=("condition", "task"),
    metrics=built_in("acc", "acc_norm"),
    summarise=task_scores,
    draw=by_task,
)
