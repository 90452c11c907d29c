"""Say in plain words what one task's pathway study shows, and what should give a reader pause."""

from __future__ import annotations

import numpy as np
import pandas as pd

from lens_probes.readouts.answers import normalise
from lens_probes.readouts.probes.samples import label_doubts
from lens_probes.results.intervals import auroc
from lens_probes.results.summary import SMALLEST_GROUP
from lens_probes.studies.pathway.nulls import flips

_SMALL = 20
_NAMES = {"probe_delta_p": "ΔP", "accuracy": "accuracy", "idk_rate": "I-don't-know"}
VERDICTS = {
    "no signal": (
        "The probe does not clearly tell right answers from wrong ones, so the groups mean nothing."
    ),
    "question only": (
        "No evidence of two pathways: under knockout the probe is not clearly better than chance."
    ),
    "answer only": (
        "No evidence of two pathways: the knockout costs the probe nothing that can be measured."
    ),
    "mostly question": (
        "Little evidence of two pathways: under knockout the probe keeps less than a quarter of "
        "its lead over chance, which a few common answers can explain."
    ),
    "too few": (
        "No evidence of two pathways: the knockout weakens the probe, but too few samples fall "
        "in one of the groups."
    ),
    "two pathways": (
        "Consistent with two pathways: the knockout takes part of the probe's signal and leaves "
        "part. This does not prove that different samples use them."
    ),
}


def verdict(
    labels: np.ndarray, clean: np.ndarray, edited: np.ndarray, retrained: np.ndarray
) -> pd.DataFrame:
    """One row: a key of VERDICTS, and the AUROCs behind it. Shuffling or shifting cannot fake those."""
    before, after = auroc(labels, clean), auroc(labels, edited)
    lost, least_lost, _ = auroc(labels, clean, minus=edited)
    flipped = flips(clean, edited)
    passed = {
        "no signal": before[1] > 0.5,
        "answer only": least_lost > 0 and lost > 0.02,
        "question only": after[1] > 0.5,
        "mostly question": after[0] - 0.5 >= (before[0] - 0.5) / 4,
        "too few": min(flipped.sum(), (~flipped).sum()) >= SMALLEST_GROUP,
    }
    name = next((failure for failure, holds in passed.items() if not holds), "two pathways")
    scores = {
        "auroc": before[0],
        "auroc_knockout": after[0],
        "auroc_retrained": auroc(labels, retrained)[0],
    }
    return pd.DataFrame([{"verdict": name} | scores])


def findings(tables: dict[str, pd.DataFrame]) -> list[str]:
    samples, found = tables["samples"], tables["verdict"].iloc[0]
    layer = samples["layer"].iloc[0]
    lines = [
        f"{samples['correct'].mean():.0%} of {len(samples)} answers are right. The probe has AUROC "
        f"{found.auroc:.2f}; {found.auroc_knockout:.2f} under knockout, and {found.auroc_retrained:.2f} "
        f"if retrained there. At layer {layer}, where it is best, "
        f"{(samples['group'] == 'Q-anchored').mean():.0%} of the samples are Q-anchored.",
        VERDICTS[found.verdict],
    ]
    for metric, own in tables["gaps"].groupby("metric", sort=False):
        row = own[own["layer"] == layer].iloc[0]
        if pd.notna(row.p_value):
            outcome = "exceeds" if row.exceeds_null else "does not exceed"
            lines.append(
                f"The {_NAMES[metric]} gap (Q − A) is {row.gap:+.0f} points and {outcome} its "
                "null in size: shuffled knockout outputs give "
                f"{row.null_low:+.0f} to {row.null_high:+.0f}. It exceeds it at "
                f"{own['exceeds_null'].sum()} of {own['p_value'].count()} layers, where chance "
                "alone gives up to 5 %."
            )
    return lines


def doubts(tables: dict[str, pd.DataFrame]) -> list[str]:
    samples = tables["samples"]
    layer = samples["layer"].iloc[0]
    lines = [
        f"{count} samples were dropped: {reason}."
        for reason, count in tables["dropped"]["reason"].value_counts().items()
    ]
    lines += [
        f"Tiny group: {group} has {size} of the samples at layer {layer}."
        for group, size in _sizes(samples).items()
        if size < _SMALL
    ]
    lines += label_doubts(~samples["correct"].to_numpy(bool), samples["cut_off"])
    if (repeating := samples["repeats_key"].mean()) > 0.1:
        lines.append(
            f"{repeating:.0%} of the answers restate the key words, where the knockout does not "
            "block them. Such samples can look A-anchored for that alone."
        )
    if (fewer := min((samples["p_clean"] > 0.5).sum(), (samples["p_clean"] <= 0.5).sum())) < _SMALL:
        lines.append(
            f"At layer {layer} the probe gives {len(samples) - fewer} of {len(samples)} samples "
            "the same class, so few can flip. Use more questions, or ones that the model gets "
            "right about half of the time."
        )
    counts = tables["flips"].set_index("layer").loc[layer]
    ways = counts[["flipped_to_wrong", "flipped_to_right"]]
    if ways.sum() >= SMALLEST_GROUP and ways.max() >= 0.9 * ways.sum():
        target = "hallucinated" if ways.idxmax() == "flipped_to_wrong" else "right"
        lines.append(
            f"One-way flips: {ways.max()} of {ways.sum()} at layer {layer} go to “{target}”. The "
            "groups then mirror the probe's clean prediction, and the accuracy gap restates its "
            "accuracy."
        )
    accuracy = tables["gaps"].query("layer == @layer and metric == 'accuracy'").iloc[0]
    for side in ("right", "wrong"):
        if accuracy.gap * (within := accuracy[f"gap_predicted_{side}"]) < 0:
            lines.append(
                f"The accuracy gap of {accuracy.gap:+.0f} points reverses, to {within:+.0f}, "
                f"among the samples predicted {side}."
            )
    answers = samples["answer"].map(normalise)
    shared = (samples.groupby(answers)["fold"].transform("nunique") > 1).mean()
    if shared > 0.1:
        lines.append(
            f"Answers shared across splits: {shared:.0%} of the samples give an answer that is "
            "also in their training folds, so the probe may learn which answers tend to be right."
        )
    survivors = samples.query("group == 'A-anchored' and p_clean <= 0.5")["answer"].value_counts()
    if survivors.sum() >= SMALLEST_GROUP and survivors.iloc[0] > survivors.sum() / 2:
        lines.append(
            f"Of the {survivors.sum()} A-anchored samples that are predicted right, "
            f"{survivors.iloc[0]} give the one answer {survivors.index[0]!r}."
        )
    if short := int((samples["n_random"] < samples["n_key"]).sum()):
        lines.append(
            f"{short} questions have fewer other tokens than key tokens, so their random control "
            "blocks less than the knockout does."
        )
    return lines


def _sizes(samples: pd.DataFrame) -> pd.Series:
    return samples["group"].value_counts().reindex(["Q-anchored", "A-anchored"], fill_value=0)
