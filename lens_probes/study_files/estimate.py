"""How long will a study take, and in how much memory? Count its work, and time one batch."""

from __future__ import annotations

import gc
import time
from typing import NamedTuple

import pandas as pd

from lens_probes.data.items import Item
from lens_probes.engine.runner import Runner
from lens_probes.models import weights
from lens_probes.models.loading import load_model
from lens_probes.study_files.functions import Entry, with_defaults
from lens_probes.study_files.study import Study
from lens_probes.study_files.work import PRUNING_PASSES, Work

_FLOAT_BYTES = 4
_FEATURE_COPIES = {"fit_probes": 1, "pathways": 2}


class Step(NamedTuple):
    """A row of the estimate: one intervention or analysis on one model."""

    model: str
    step: str
    kind: str
    tokens: int
    minutes: float
    memory_gb: float


def estimate(study: Study) -> pd.DataFrame:
    """For each model and step: the work in tokens through the whole model, minutes and memory.

    It is rough: expect the time to be right within a factor of two.
    """
    steps = []
    for label in study.models:
        steps += _steps_on(study, label)
        gc.collect()  # Free this model's memory before the next one loads.
    return pd.DataFrame(steps, columns=Step._fields)


def _steps_on(study: Study, label: str) -> list[Step]:
    runner = Runner(load_model(**study.models[label]))
    tokens_a_minute = 60 * _tokens_a_second(runner)
    held_bytes = _model_and_batch_bytes(runner)
    steps = []
    for name, entry in [*study.interventions.items(), *study.analyses.items()]:
        settings = with_defaults(entry)
        work = Work(runner, settings)
        peak_bytes = held_bytes + _pruned_bytes(runner, settings) + _feature_bytes(work)
        if entry["kind"] == "prune":  # Its weights stay until the model's last analysis ends.
            held_bytes = peak_bytes
        if tokens := work.total():
            minutes = tokens / tokens_a_minute
            steps.append(
                Step(label, name, entry["kind"], round(tokens), minutes, peak_bytes / 2**30)
            )
    return steps


def _tokens_a_second(runner: Runner) -> float:
    """Time half a batch of prompts that share no tokens."""
    length = min(64, runner.net.n_ctx)
    count = max(1, min(runner.budget // length, 128) // 2)
    items = [Item.of([3 + row] * length) for row in range(count)]
    plans = runner.plans([()])
    runner.route(plans)  # The model's self-checks run here, before the clock starts.
    start = time.perf_counter()
    runner.measure(items, plans, lambda state: {"top": state.per_read(state.logits().amax(-1))})
    return count * length / (time.perf_counter() - start)


def _model_and_batch_bytes(runner: Runner) -> int:
    net = runner.net
    model = sum(tensor.numel() * tensor.element_size() for tensor in net.model.parameters())
    # A batch holds each block's input, and about 24 times that for the block that is running.
    activations = runner.budget * net.cfg.d_model * (net.n_layers + 24)
    logits = 512 * net.cfg.d_vocab
    return int(model + _FLOAT_BYTES * (activations + logits))


def _pruned_bytes(runner: Runner, settings: Entry) -> int:
    """Each pruning is a copy of the blocks' matrices. A sweep of sparsities holds one at a time."""
    methods = [
        settings.get("method"),
        *settings.get("pruning", ()),
        *settings.get("methods", ())[:1],
    ]
    copies = sum(method in PRUNING_PASSES for method in methods)
    return copies * weights.block_size(runner.net) * runner.net.dtype.itemsize


def _feature_bytes(work: Work) -> int:
    """Probes read a vector for each layer and example, one task at a time."""
    net, copies = work.runner.net, _FEATURE_COPIES.get(work.settings["kind"], 0)
    examples = max(map(len, work.tasks), default=0)
    return _FLOAT_BYTES * copies * examples * net.n_layers * int(net.cfg.d_model)
