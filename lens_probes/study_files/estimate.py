"""How long will a study take, and in how much memory? Count its work, and time a little of it."""

from __future__ import annotations

import gc
import math
from typing import NamedTuple

import pandas as pd
import torch

from lens_probes.engine.runner import Runner
from lens_probes.models import weights
from lens_probes.models.loading import load_model
from lens_probes.models.network import Network
from lens_probes.study_files import rates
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

    The minutes include fitting probes, and uploading pruned weights to a GPU. It is rough:
    expect the time to be right within a factor of two.
    """
    steps = []
    for label in study.models:
        steps += _steps_on(study, label)
        gc.collect()  # Free this model's memory before the next one loads.
        torch.cuda.empty_cache()
    return pd.DataFrame(steps, columns=Step._fields)


def _steps_on(study: Study, label: str) -> list[Step]:
    runner = Runner(load_model(**study.models[label]))
    tokens_a_second = rates.tokens_a_second(runner)
    held_bytes = _model_and_batch_bytes(runner)
    steps = []
    for name, entry in [*study.interventions.items(), *study.analyses.items()]:
        settings = with_defaults(entry)
        work = Work(runner, settings)
        peak_bytes = held_bytes + _pruned_bytes(runner, settings) + _feature_bytes(work)
        if entry["kind"] == "prune":  # Its weights stay until the model's last analysis ends.
            held_bytes = peak_bytes
        if tokens := work.total():
            seconds = tokens / tokens_a_second + _fitting_seconds(work)
            minutes = (seconds + _upload_seconds(study, work)) / 60
            steps.append(
                Step(label, name, entry["kind"], round(tokens), minutes, peak_bytes / 2**30)
            )
    return steps


def _fitting_seconds(work: Work) -> float:
    if not work.probes_per_task:
        return 0.0
    net, sizes = work.runner.net, [len(task[: work.settings.get("limit")]) for task in work.tasks]
    return work.probes_per_task * sum(rates.seconds_a_probe(n, net.cfg.d_model) for n in sizes)


def _upload_seconds(study: Study, work: Work) -> float:
    """Each pruning goes to the device once for a step, or for each batch if it cannot stay there."""
    net, n_uploads = work.runner.net, float(work.prunings_used(study.interventions))
    if net.device.type == "cpu" or not n_uploads:
        return 0.0
    size = weights.block_size(net) * net.dtype.itemsize
    if net.device.type == "cuda" and size > _free_on_gpus(net):
        tokens = work.one_pass + (work.text if "text" in work.settings else 0)
        n_uploads *= math.ceil(tokens / work.runner.budget)
    return n_uploads * size / rates.bytes_a_second(net.device)


def _free_on_gpus(net: Network) -> int:
    devices = {parameter.device for parameter in net.model.parameters()}
    return sum(torch.cuda.mem_get_info(device)[0] for device in devices if device.type == "cuda")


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
