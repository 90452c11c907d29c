"""In which layers does information move between tokens?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from lens_probes.arguments import at_least
from lens_probes.data.tasks import as_tasks
from lens_probes.data.tokens import Item
from lens_probes.engine.passes import Pass
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Runner, RunOptions
from lens_probes.interventions.knockout import knockout
from lens_probes.interventions.positions import Positions, Where
from lens_probes.jobs.pieces import compute
from lens_probes.models.network import Model
from lens_probes.readouts.record import example_index, long_form, record
from lens_probes.results.result import Result


def sweep_knockout(
    model: Model,
    examples: Any,
    keys: Positions | Mapping[str, Positions],
    *,
    queries: Positions = "last",
    window: int | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Block attention in a window of layers, centred on each layer in turn (Geva et al. 2023).

    Rows: `condition, task, example, layer, p_clean, p_knockout, relative_change`. The last is
    100 · (p_knockout − p_clean) / p_clean for the clean model's top token.

    Args:
        keys: The positions to block, or several such by name.
        window: Layers to block at a time. Geva et al. use 9 of 48; the default is that share of
            this model's, and at least 3.
    """
    at_least(1, window=window)
    tasks, runner = as_tasks(examples), Runner(model, **options)
    depth = runner.net.n_layers
    width = window or max(3, round(9 * depth / 48))
    named = dict(keys) if isinstance(keys, Mapping) else {str(keys): keys}
    spans = [
        range(max(0, centre - width // 2), min(depth, centre + (width + 1) // 2))
        for centre in range(depth)
    ]
    conditions = {
        f"{name}, layer {i}": (knockout(own, queries=queries, layers=span),)
        for name, own in named.items()
        for i, span in enumerate(spans)
    }
    items = runner.encoder.prompts(tasks)
    prob = compute(runner, _top_token, items, [(), *conditions.values()])["prob"].astype(float)
    axes: Any = [
        {"condition": np.repeat(list(named), depth), "layer": [*range(depth)] * len(named)},
        example_index(tasks),
    ]
    rows = long_form(
        axes, p_clean=prob[0], p_knockout=prob[1:], relative_change=100 * (prob[1:] / prob[0] - 1)
    )
    doubts = [
        f"{name} includes position 0 in {count} prompts. That also removes the attention sink, "
        "which disturbs the model whatever the token is."
        for name, own in named.items()
        if (count := sum(Where.of(own).codes(item)[0] for item in items))
    ]
    return record("knockout", rows, runner, tasks, conditions, {"window": width}, doubts=doubts)


def _top_token(runner: Runner, items: Sequence[Item], plans: Sequence[Plan]) -> Arrays:
    top: list[Tensor] = []

    def read(state: Pass) -> dict[str, Tensor]:
        probs = state.logits().softmax(-1)
        if state.condition == 0:
            top[:] = [probs.argmax(-1, keepdim=True)]
        return {"prob": state.per_read(probs.gather(1, top[0])[:, 0])}

    return runner.measure(items, plans, read)
