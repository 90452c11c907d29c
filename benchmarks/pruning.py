"""Wanda and SparseGPT against the literal versions that the tests use as their oracle."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import lens_probes as lp
from benchmarks.measuring import load, race, report
from tests import literal_pruning

NAME = "distilbert/distilgpt2"


def pruning() -> None:
    model, folder = load(NAME), Path(os.environ["LENS_PROBES_DATA"], "wikitext2")
    train, test = (
        (folder / f"{split}.txt").read_text("utf-8")[:60_000] for split in ("train", "test")
    )
    tokens = model.to_tokens(train, prepend_bos=False, truncate=False)[0, :8192].view(32, 256)
    windows = model.to_tokens(test, prepend_bos=False, truncate=False)[0, :4096].view(8, 512)
    for method, tolerance in (("wanda", 0.01), ("sparsegpt", 0.03)):
        run = partial(lp.prune, model, method, calibration=tokens)
        fresh = [AutoModelForCausalLM.from_pretrained(NAME).eval() for _ in range(2)]
        plain = fresh[0]
        ours, theirs = race(
            run, lambda f=fresh, m=method: literal_pruning.prune(f.pop(), m, tokens, 0.5), rounds=2
        )
        with torch.no_grad():
            expected = np.exp(np.mean([plain(row[None], labels=row[None]).loss for row in windows]))
        found = (
            lp.perplexity(model, [test], {method: ours.output}, window=512, max_windows=8)
            .summary()["value"]
            .iloc[-1]
        )
        np.testing.assert_allclose(found, expected, rtol=tolerance)
        report(
            f"`{method}`, distilgpt2, 32 × 256 tokens",
            ours,
            theirs,
            note=f"perplexity {found:.1f} / {expected:.1f}",
        )
