"""Metrics of each layer's whole distribution at the last prompt token. They need no answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lens_probes.data.example import Task
from lens_probes.data.items import Item
from lens_probes.engine.passes import Pass, Stage
from lens_probes.engine.plan import Plan
from lens_probes.engine.progress import step_name
from lens_probes.engine.runner import Arrays, Condition, Runner
from lens_probes.engine.scoring import chunks, divergence
from lens_probes.jobs.pieces import compute
from lens_probes.readouts.lens_decoding import decoder, require_lens
from lens_probes.readouts.metrics import of_outputs
from lens_probes.readouts.tuned_lens import TunedLens


def output_columns(
    runner: Runner,
    tasks: Sequence[Task],
    conditions: Mapping[str, Condition],
    stages: list[Stage],
    lens: TunedLens | None,
    metrics: dict[str, Any],
) -> Arrays:
    """An array of `[condition, example, stage]` under the name of each metric.

    A metric is `"kl_to_output"`, or anything that `of_outputs` takes.
    """
    if not metrics:
        return {}
    prompts, runs = runner.encoder.prompts(tasks), list(conditions.values())
    arrays = compute(runner, _values, prompts, runs, stages=stages, lens=lens, metrics=metrics)
    return {name: arrays[name] for name in metrics}


@step_name("Reading the lens")
def _values(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    stages: list[Stage],
    lens: TunedLens | None,
    metrics: dict[str, Any],
) -> Arrays:
    require_lens(runner, plans)

    def log_probs(this_pass: Pass, stage: Stage, rows: Tensor) -> Tensor:
        return decoder(this_pass, [stage], lens)(rows).log_softmax(-1)

    def read(this_pass: Pass) -> dict[str, Tensor]:
        batch = this_pass.batch
        values = {name: torch.empty(len(batch.items), len(stages)).double() for name in metrics}
        for chunk in chunks(len(batch.items)):
            rows = batch.read_row[chunk]
            output = runner.net.unembed(this_pass.final[rows]).log_softmax(-1)
            for index, stage in enumerate(stages):
                edited = clean = log_probs(this_pass, stage, rows)
                if this_pass is not this_pass.clean:
                    clean = log_probs(this_pass.clean, stage, rows)
                for name, metric in metrics.items():
                    if metric == "kl_to_output":
                        value = divergence(output, edited)
                    else:
                        value = of_outputs(metric, clean, edited, batch.items[chunk])
                    values[name][chunk, index] = value.cpu()
        return values

    return runner.measure(items, plans, read, stages)
