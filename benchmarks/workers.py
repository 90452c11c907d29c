"""Two Dask workers against the most that two cores can give: two independent processes."""

from __future__ import annotations

import multiprocessing
import time
from functools import partial
from typing import Any

import numpy as np
import torch

import lens_probes as lp
from benchmarks.heads import prompts
from benchmarks.measuring import GPT2, load, timed
from lens_probes.jobs.clusters import cluster

ROUNDS = 2


def _alone(barrier: Any, seconds: Any) -> None:
    torch.set_num_threads(1)
    model = load(GPT2)
    examples = prompts(model, 16, 0)
    for _ in range(ROUNDS):
        barrier.wait()
        start = time.perf_counter()
        lp.sweep_heads(model, examples)
        seconds.put(time.perf_counter() - start)


def workers() -> None:
    context = multiprocessing.get_context("spawn")
    barrier, seconds = context.Barrier(3), context.Queue()
    processes = [context.Process(target=_alone, args=(barrier, seconds)) for _ in range(2)]
    for process in processes:
        process.start()
    model = load(GPT2)
    examples = prompts(model, 16, 0)
    torch.set_num_threads(2)
    ideals, spreads = [], []
    with cluster(workers=2) as client:
        assert set(client.run(torch.get_num_threads).values()) == {1}
        lp.sweep_heads(model, ["One two"], client=client)  # The workers load the model.
        for _ in range(ROUNDS):  # In turns, since a shared machine's speed drifts.
            barrier.wait()
            ideals.append(np.mean([seconds.get() for _ in processes]) / 2)  # Each did it all.
            spreads.append(timed(partial(lp.sweep_heads, model, examples, client=client)))
    for process in processes:
        process.join()
    ideal, ours = min(ideals), min(spreads)
    here = lp.sweep_heads(model, examples, heads=["9.9"])
    np.testing.assert_allclose(
        ours.output.rows.query("condition == 'L9H9'")["value"], here.rows["value"], atol=1e-4
    )
    print(
        f"| Two one-thread workers, gpt2 sweep | {ours.seconds:.1f} | {ideal:.1f} | "
        f"{ideal / ours.seconds:.2f}× | | | against two independent processes |"
    )
