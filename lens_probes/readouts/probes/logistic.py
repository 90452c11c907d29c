"""Fit many logistic regressions, on all cores and through the cache."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sklearn
import torch
from jaxtyping import Bool, Float
from scipy.special import logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits

from lens_probes.engine import progress
from lens_probes.jobs.digests import code_digest, digest
from lens_probes.jobs.store import Store

Features = Float[np.ndarray, "example layer d_model"]
Labels = Bool[np.ndarray, "example"]
Cache = str | Path | None

_FEWEST_VALUES_FOR_THREADS = 200_000  # A smaller fit is mostly Python, which threads only slow.


class Training(NamedTuple):
    """What one probe learns: the labels of all examples, and which examples it may see."""

    labels: Labels
    seen: Bool[np.ndarray, "example"]


def fit(
    features: Float[np.ndarray, "example d_model"], labels: Labels, c: float
) -> Float[np.ndarray, "d_model+1"]:
    """Weights on the raw features, then the bias. One class, or none, gives a constant probe."""
    if labels.all() or not labels.any():
        return np.append(
            np.zeros(features.shape[1]), logit((labels.sum() + 0.5) / (len(labels) + 1))
        )
    # Everything stays in the features' own precision, since a fit's time goes on reading them.
    mean = features.mean(0, dtype=float).astype(features.dtype)
    standard = features - mean
    spread = np.sqrt(np.einsum("ed,ed->d", standard, standard) / len(standard))
    spread[spread <= 1e-5 * np.abs(mean) + 1e-12] = np.inf  # Constant but for rounding.
    standard /= spread
    model = LogisticRegression(C=c, max_iter=500).fit(standard, labels)
    weight = model.coef_[0].astype(float) / spread
    return np.append(weight, model.intercept_[0] - weight @ mean)


def fit_all(
    features: Features, trainings: Sequence[Training], c: float, cache: Cache = None
) -> Float[np.ndarray, "training layer d_model+1"]:
    """A probe for each training and layer. In the cache, each is filed under the data it saw."""
    store = Store(cache) if cache else None

    def fit_one(training: Training, layer: int) -> np.ndarray:
        data = features[training.seen, layer], training.labels[training.seen], c
        if store is None:
            return fit(*data)
        key = digest([code_digest(), sklearn.__version__, data])
        if (saved := store.get(key)) is None:
            saved = {"probe": fit(*data)}
            store.put(key, saved)
        return saved["probe"]

    n_layers, probes = features.shape[1], []
    jobs = [delayed(fit_one)(*job) for job in product(trainings, range(n_layers))]
    n_threads = torch.get_num_threads() if features[:, 0].size > _FEWEST_VALUES_FOR_THREADS else 1
    with (
        threadpool_limits(1),  # One fit on each core is faster than all cores on each fit.
        sklearn.config_context(assume_finite=True),
        warnings.catch_warnings(),
        progress.bar(len(jobs), "Fitting", "probes", len(jobs), silent=False) as bar,
    ):
        warnings.filterwarnings("once", category=ConvergenceWarning)
        for probe in Parallel(n_threads, backend="threading", return_as="generator")(jobs):
            probes.append(probe)
            bar.update()
    return np.reshape(probes, (len(trainings), n_layers, -1))
