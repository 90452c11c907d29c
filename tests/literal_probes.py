"""Cross-validated probes by scikit-learn alone, in float64 on one thread: an oracle and a baseline."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits


def cross_validated(features, labels, fold, c):
    """P(label 1) as `[example, layer]`."""
    scores = np.empty(features.shape[:2])
    with threadpool_limits(1):
        for k, layer in np.ndindex(fold.max() + 1, features.shape[1]):
            train, test = features[fold != k, layer], features[fold == k, layer]
            mean, spread = train.mean(0, dtype=float), train.std(0, dtype=float)
            probe = LogisticRegression(C=c, max_iter=500)
            probe.fit((train - mean) / spread, labels[fold != k])
            scores[fold == k, layer] = probe.predict_proba((test - mean) / spread)[:, 1]
    return scores


def made_up(n_examples, n_layers, d_model):
    """Features and labels. Like activations, the features are correlated, off centre and uneven."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((n_examples, 256), np.float32)
    labels = factors[:, :32].sum(1) + 4 * rng.standard_normal(n_examples) > 0
    features = np.empty((n_examples, n_layers, d_model), np.float32)
    for layer in range(n_layers):
        loadings = rng.standard_normal((256, d_model)) / np.arange(1, 257)[:, None] ** 0.5
        values = factors @ loadings.astype(np.float32) + rng.standard_normal((n_examples, d_model))
        features[:, layer] = (values + rng.normal(0, 30, d_model)) * rng.lognormal(0, 1, d_model)
    return features, labels
