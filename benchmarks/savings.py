"""What the allocator's settings and the fused kernels each save in a sweep."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import lens_probes as lp
from benchmarks.heads import prompts
from benchmarks.measuring import GPT2, Timing, load, report, timed

WITHOUT = {
    "allocator": ("lens_probes.engine.runner.reusing_memory", nullcontext),
    "kernels": ("lens_probes.engine.replay.fused", lambda shortcuts: nullcontext()),
}


@cache
def _model() -> Any:
    return load(GPT2)


def _sweep(without: str | None) -> Timing:
    with patch(*WITHOUT[without]) if without else nullcontext():
        model, heads = _model(), [f"{layer}.{head}" for layer in (2, 8) for head in range(8)]
        examples = prompts(model, 32, 0)
        return replace(timed(lambda: lp.sweep_heads(model, examples, heads=heads)), output=None)


def savings() -> None:
    """The allocator's settings outlast a call, so each variant has a process. They take turns."""
    variants = [None, *WITHOUT]
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {v: stack.enter_context(ProcessPoolExecutor(1, spawn)) for v in variants}
        rounds = [{v: pools[v].submit(_sweep, v).result() for v in variants} for _ in range(4)]
    best = {variant: min(timings[variant] for timings in rounds) for variant in variants}
    for name in WITHOUT:
        report(f"A sweep of 16 heads, against ours without the {name}", best[None], best[name])
