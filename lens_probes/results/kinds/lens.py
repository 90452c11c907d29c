"""The logit lens or a tuned lens: the answer as each layer sees it."""

from __future__ import annotations

import pandas as pd

from lens_probes.results.charts import by_layer
from lens_probes.results.kind import Kind, Measured
from lens_probes.results.metrics import built_in
from lens_probes.results.summary import (
    paired,
)


def _views(result: Measured) -> list[str]:
    views = ["accuracy", "prob"]
    if result.rows["logit_diff"].notna().any():
        views.append("logit_diff")
    if result.rows["condition"].nunique() > 1:
        views.append("delta_p")
    return views


def _last_layer(result: Measured, summary: pd.DataFrame) -> pd.DataFrame:
    last = summary["layer"].max()
    if "model" in summary:  # Models differ in depth.
        last = summary.groupby("model")["layer"].transform("max")
    is_main_metric = summary["metric"].isin(["accuracy", "prob", "logit_diff"])
    return summary[(summary["layer"] == last) & is_main_metric]


KIND = Kind(
    groups=("condition", "task", "layer", "site"),
    metrics=built_in("accuracy", "top_k_accuracy", "prob", "rank", "logit_diff", "delta_p", "kl"),
    summarise=paired,
    draw=by_layer,
    views=_views,
    headline=_last_layer,
    caption="Each layer's residual stream, decoded as if it were the last.",
)
