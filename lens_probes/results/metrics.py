"""Each metric's column, title and unit."""

from __future__ import annotations

from typing import NamedTuple


class Metric(NamedTuple):
    column: str
    title: str
    share: bool = False  # A mean of yes-or-no values.
    scale: float = 1  # Figures show value × scale.
    floor: float = float("-inf")


METRICS = {
    "accuracy": Metric("correct", "Answer accuracy (%)", share=True, scale=100),
    "top_k_accuracy": Metric("in_top_k", "Answer in the top k (%)", share=True, scale=100),
    "prob": Metric("prob", "Answer probability (0–1)", floor=0),
    "rank": Metric("rank", "Answer rank (1 = top token)", floor=1),
    "logit_diff": Metric("logit_diff", "Logit difference (nats)"),
    "delta_p": Metric("delta_p", "ΔP of the answer (percentage points)"),
    "kl": Metric("kl", "KL from the clean model (nats)", floor=0),
    "angle": Metric("angle", "Angle to the clean states (degrees)", floor=0),
    "loss": Metric("loss", "Loss (nats)", floor=0),
    "acc": Metric("correct", "Accuracy (%)", share=True, scale=100),
    "acc_norm": Metric("correct_norm", "Length-normalised accuracy (%)", share=True, scale=100),
    "perplexity": Metric("loss", "Perplexity (per token)"),
    "idk_rate": Metric("abstained", "I-don't-know rate (%)", share=True, scale=100),
    "probe_delta_p": Metric("probe_delta_p", "ΔP of the probe (percentage points)"),
    "flip_rate": Metric("flipped", "Probe predictions flipped (%)", share=True, scale=100),
    "log_popularity": Metric("log_popularity", "Popularity (log₁₀ page views)"),
    "relative_change": Metric(
        "relative_change", "Change in the top token's probability (% of clean)"
    ),
    "auroc": Metric("auroc", "AUROC (0.5 = chance)"),
    "direct_effect": Metric("direct_effect", "Direct effect on the logit difference (nats)"),
    "ablation_effect": Metric("ablation_effect", "Logit difference lost by ablation (nats)"),
}


def metric(name: str) -> Metric:
    """A built-in metric, or a plain mean under a user's own name."""
    return METRICS.get(name, Metric(name, name))
