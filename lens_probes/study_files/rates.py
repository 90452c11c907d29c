"""How fast this machine is, from short trials of each kind of work."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
import torch

from lens_probes.data.items import Item
from lens_probes.engine import progress
from lens_probes.engine.runner import Runner
from lens_probes.readouts.probes.logistic import Training, fit_all

_MOST_EXAMPLES_TRIED = 500


def tokens_a_second(runner: Runner) -> float:
    """Time half a batch of prompts that share no tokens."""
    length = min(64, runner.net.n_ctx)
    count = max(1, min(runner.budget // length, 128) // 2)
    items = [Item.of([3 + row] * length) for row in range(count)]
    plans = runner.plans([()])
    runner.route(plans)  # The model's self-checks run here, before the clock starts.
    seconds = _timed(
        lambda: runner.measure(
            items, plans, lambda run: {"top": run.per_read(run.logits().amax(-1))}
        )
    )
    return count * length / seconds


def seconds_a_probe(n_examples: int, d_model: int) -> float:
    """On made-up features that are correlated as activations are, since that slows a fit."""
    rng, n_tried = np.random.default_rng(0), int(np.clip(n_examples, 10, _MOST_EXAMPLES_TRIED))
    factors = rng.standard_normal((n_tried, 64)) / np.arange(1, 65) ** 0.5
    shared = factors @ rng.standard_normal((64, d_model))
    features = (shared + rng.standard_normal(shared.shape)).astype(np.float32)[:, None]
    training = Training(np.arange(n_tried) % 2 == 0, np.arange(n_tried) < 0.75 * n_tried)
    trainings = [training] * 4 * torch.get_num_threads()
    with progress.hidden():
        fit_all(features, trainings[:1], 0.01)  # The first fit loads libraries.
        seconds = _timed(lambda: fit_all(features, trainings, 0.01))
    return seconds / len(trainings) * max(1, n_examples / n_tried)


def bytes_a_second(device: torch.device) -> float:
    """From the CPU to the device. Reading a value back waits for the copy to end."""
    values = torch.ones(2**24)
    return values.nbytes / _timed(lambda: values.to(device)[-1].item())


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
