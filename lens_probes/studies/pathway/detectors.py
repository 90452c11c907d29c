"""Detectors that use the pathways. The paper's equations were not available: these are our reconstruction."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Int

from lens_probes.readouts.probes.classifiers import (
    CrossValidated,
    Features,
    fit,
    many_small_fits,
    predict,
)
from lens_probes.results.intervals import auroc
from lens_probes.results.summary import DETECTORS, LEVEL, aurocs
from lens_probes.studies.pathway.nulls import flips


def detector_table(
    table: pd.DataFrame,
    all_clean: Features,
    all_edited: Features,
    layers: Int[np.ndarray, "example"],
    c: float,
    seed: int,
) -> pd.DataFrame:
    """AUROCs at each fold's layer: the plain probe, the baselines, Mixture-of-Probes and its two ablations.

    Mixture-of-Probes is π·p_Q + (1 − π)·p_A. The gate π, which is the self-awareness probe,
    predicts the group from clean activations, and each expert is trained on its own group. The
    training samples' groups come from an inner cross-validation, so no test label is ever used.
    """
    labels, fold = table["label"].to_numpy(bool), table["fold"].to_numpy()
    gate, expert_q, expert_a = np.empty((3, len(labels)))
    for k in range(fold.max() + 1):
        train, test = fold != k, fold == k
        clean, edited = all_clean[:, layers[test][0]], all_edited[:, layers[test][0]]
        inner = np.unique(fold[train], return_inverse=True)[1]
        probes = CrossValidated.fit(clean[train, None], labels[train], inner, c)
        group = flips(probes.predict(clean[train, None]), probes.predict(edited[train, None]))[:, 0]
        with many_small_fits():
            gate[test] = predict(fit(clean[train], group, c), clean[test])
            for expert, own in ((expert_q, group), (expert_a, ~group)):
                expert[test] = predict(fit(clean[train][own], labels[train][own], c), clean[test])
    random = np.random.default_rng(seed).random(len(labels))
    scores = table.assign(
        mixture=gate * expert_q + (1 - gate) * expert_a,
        random_gate=random * expert_q + (1 - random) * expert_a,
    )
    # Two convex experts trained on all the data are both the plain probe, whatever the gate says.
    mixtures = {
        "Mixture-of-Probes": "mixture",
        "MoP, random gate": "random_gate",
        "MoP, vanilla experts": "p_probe",
    }
    found = aurocs(scores, ["task"], DETECTORS | mixtures).assign(target="hallucination")
    awareness = (
        table["task"].iloc[0],
        "self-awareness probe",
        "auroc",
        *auroc(table["flipped"], gate),
        len(labels),
        "pathway",
    )
    return pd.concat(
        [found, pd.DataFrame([awareness], columns=["task", "detector", *LEVEL, "target"])],
        ignore_index=True,
    )
