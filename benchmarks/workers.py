"""Two Dask workers against the most that two cores can give: two independent processes."""

from __future__ import annotations

import multiprocessing
import time
from typing import Any

import numpy as np
import torch

import lens_probes as lp
from benchmarks.heads import prompts
from benchmarks.measuring import GPT2, load
from lens_probes.engine.workers import cluster


def _alone(barrier: Any, seconds: Any) -> None:
    torch.set_num_threads(1)
    model = load(GPT2)
    examples = prompts(model, 16, 0)
    barrier.wait()
    start = time.perf_counter()
    lp.sweep_heads(model, examples)
    seconds.put(time.perf_counter() - start)


def workers() -> None:
    context = multiprocessing.get_context("spawn")
    barrier, seconds = context.Barrier(2), context.Queue()
    processes = [context.Process(target=_alone, args=(barrier, seconds)) for _ in range(2)]
    for process in processes:
        process.start()
    ideal = np.mean([seconds.get() for _ in processes]) / 2  # Each did the whole sweep.
    for process in processes:
        process.join()
    model = load(GPT2)
    examples = prompts(model, 16, 0)
    torch.set_num_threads(2)
    with cluster(workers=2) as client:
        lp.sweep_heads(
            model, ["One two", "Three four"], client=client
        )  # The workers load the model.
        start = time.perf_counter()
        spread = lp.sweep_heads(model, examples, client=client)
        ours = time.perf_counter() - start
    here = lp.sweep_heads(model, examples, heads=["9.9"])
    np.testing.assert_allclose(
        spread.rows.query("condition == 'L9H9'")["value"], here.rows["value"], atol=1e-4
    )
    print(
        f"| Two one-thread workers, gpt2 sweep | {ours:.1f} | {ideal:.1f} | {ideal / ours:.2f}× | "
        "| | against two independent processes |"
    )
