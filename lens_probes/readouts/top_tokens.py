"""Every layer's top prediction at every position of one prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from lens_probes.data.items import Item
from lens_probes.data.tasks import as_task
from lens_probes.engine.entry import uses_model
from lens_probes.engine.passes import Pass, Stage
from lens_probes.engine.plan import Plan
from lens_probes.engine.progress import step_name
from lens_probes.engine.runner import Arrays, Runner, RunOptions
from lens_probes.engine.scoring import chunks
from lens_probes.interventions.conditions import Interventions, as_conditions
from lens_probes.jobs.pieces import compute
from lens_probes.models.network import Model
from lens_probes.readouts.fed import note_fed
from lens_probes.readouts.lens_decoding import decoder, lens_stages, require_lens
from lens_probes.readouts.record import long_form, record
from lens_probes.readouts.tuned_lens import TunedLens
from lens_probes.results.result import Result


@uses_model
def top_tokens(
    model: Model,
    prompt: Any,
    interventions: Interventions = None,
    *,
    lens: TunedLens | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Every layer's top prediction at every position of one prompt. `.plot()` is the heat map.

    Rows: `condition, task, example, position, token, layer, top_token, prob`.

    Args:
        prompt: An `Example`, or a list of one text.

    >>> figure = lp.top_tokens(model, ["The capital of France is"]).plot()
    """
    conditions, task = as_conditions(interventions), as_task(prompt)
    if len(task) != 1:
        raise ValueError(
            f"top_tokens shows one prompt, and {task.name} has {len(task)}. Pass task[0]."
        )
    runner = Runner(model, **options)
    (item,) = runner.encoder.prompts([task])
    note_fed(runner, [item])
    stages = lens_stages(runner, "post", lens)
    items = [replace(item, reads=tuple(range(len(item.ids))))]
    arrays = compute(
        runner, _top_predictions, items, list(conditions.values()), stages=stages, lens=lens
    )
    words = np.vectorize(lambda token: runner.encoder.decode([token]), otypes=[object])
    positions = {
        "task": task.name,
        "example": 0,
        "position": range(len(item.ids)),
        "token": words(item.ids),
    }
    axes: Any = [{"condition": list(conditions)}, positions, {"layer": range(len(stages))}]
    rows = long_form(axes, top_token=words(arrays["token"][:, 0]), prob=arrays["prob"][:, 0])
    return record("tokens", rows, runner, [task], conditions, {})


@step_name("Reading the lens")
def _top_predictions(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    stages: list[Stage],
    lens: TunedLens | None,
) -> Arrays:
    """`token` and `prob`, as `[condition, 1, position, stage]`."""
    require_lens(runner, plans)

    def read(this_pass: Pass) -> dict[str, Tensor]:
        logits_of, tokens, probs = decoder(this_pass, stages, lens), [], []
        for rows in chunks(len(stages) * len(this_pass.final)):
            logits = logits_of(rows)
            tokens.append(logits.argmax(-1))
            probs.append(logits.softmax(-1).amax(-1))
        joined = {"token": torch.cat(tokens), "prob": torch.cat(probs)}
        return {name: values.view(len(stages), -1).T[None] for name, values in joined.items()}

    return runner.measure(items, plans, read, stages)
