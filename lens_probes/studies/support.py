"""What works on this model?"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch

from lens_probes.data.example import Example
from lens_probes.engine.runner import Runner
from lens_probes.interventions.heads import layer_mean_heads, scale_heads
from lens_probes.interventions.knockout import knockout
from lens_probes.interventions.pruning.prune import prune
from lens_probes.models.network import Model
from lens_probes.readouts.generation import generate
from lens_probes.readouts.lens import logit_lens
from lens_probes.readouts.likelihood import evaluate


def check_model(model: Model) -> pd.DataFrame:
    """Try each feature on a few tokens. Columns: `feature, works, note`.

    The same checks guard every call, so what does not work here is refused or falls back there.
    """
    runner = Runner(model)
    example = [Example("One two three four", answers=["five"])]

    def under(intervention: Any) -> Callable[[], Any]:
        def attempt() -> None:
            scores = evaluate(model, example, {"edit": intervention}, bos=runner.bos).rows[
                "loglikelihoods"
            ]
            if scores[0] == scores[1]:
                raise ValueError("The edit changed nothing.")

        return attempt

    def require(passed: Callable[[], bool], otherwise: str) -> Callable[[], Any]:
        def attempt() -> None:
            if not passed():
                raise ValueError(otherwise)

        return attempt

    def pruning(only: Any) -> Callable[[], Any]:
        return lambda: under(
            prune(
                model,
                "wanda",
                calibration=torch.arange(3, 19)[None],
                layers=[0],
                only=only,
                bos=False,
            )
        )()

    features = {
        "zero-shot scores, perplexity": lambda: evaluate(model, example, bos=runner.bos),
        "logit lens": lambda: logit_lens(model, example),
        "lens between attention and MLP": lambda: logit_lens(model, example, site="mid"),
        "head edits at z": under(scale_heads((0, 0))),
        "scaling at q": under(scale_heads((0, 0), site="q")),
        "means at q": under(layer_mean_heads((0, 0), site="q")),
        "knockout before the softmax": under(knockout([-2])),
        "knockout after the softmax": under(knockout([-2], when="after_softmax")),
        "pruning attention": pruning("attn"),
        "pruning MLPs": pruning("mlp"),
        "generation": lambda: generate(model, example, max_new_tokens=2, bos=runner.bos),
        "key-value cache": require(
            runner.checks.caches, "Generation falls back to running every token again."
        ),
        "fast path": require(runner.checks.fast, "Readouts fall back to plain padded batches."),
    }
    records = []
    for feature, attempt in features.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                attempt()
            records.append((feature, True, ""))
        except (ValueError, FloatingPointError) as error:
            records.append((feature, False, str(error)))
    return pd.DataFrame(records, columns=["feature", "works", "note"])
