"""Generated answers, judged as right, wrong or “I don't know”."""

from __future__ import annotations

from lens_probes.results.charts import by_task
from lens_probes.results.kind import Kind, Measured
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import (
    paired,
)


def _views(result: Measured) -> list[str]:
    is_judged = result.rows["correct"].notna().any()
    return ["accuracy", "idk_rate"] if is_judged else ["idk_rate"]


KIND = Kind(
    groups=("condition", "task"),
    metrics=built_in("accuracy", "idk_rate"),
    summarise=paired,
    draw=by_task,
    views=_views,
)
