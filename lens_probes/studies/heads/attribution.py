"""What each component writes toward the answer, beside what is lost without it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange
from torch import Tensor

from lens_probes.data.tasks import as_tasks
from lens_probes.data.tokens import Item
from lens_probes.engine.passes import Pass
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Runner, RunOptions
from lens_probes.interventions.conditions import UserHook
from lens_probes.interventions.heads import scale_heads
from lens_probes.jobs.pieces import compute
from lens_probes.models import weights
from lens_probes.models.linearise import logit_directions
from lens_probes.models.network import Model
from lens_probes.readouts.lens import require_lens
from lens_probes.readouts.likelihood import likelihoods
from lens_probes.readouts.record import example_index, long_form, record
from lens_probes.results.result import Result
from lens_probes.studies.heads.effects import Effects


def attribute_logits(model: Model, examples: Any, **options: Unpack[RunOptions]) -> Result:
    """Direct logit attribution for every head and MLP, beside the effect of zeroing it.

    `direct_effect` is the component's output at the last prompt token, projected on the logit
    difference with the final norm's scale held fixed. `ablation_effect` is the logit difference
    that is lost when that same output is zeroed and the later layers run again. Where the first is
    much larger than the second, later components make up for the loss: self-repair.

    Rows: `component, layer, head` (missing for an MLP), `task, example, direct_effect,
    ablation_effect`. The examples need a wrong choice.
    """
    tasks, runner = as_tasks(examples), Runner(model, **options)
    net = runner.net
    effects = Effects(
        runner, tasks, "logit_diff", lambda heads: scale_heads(heads, positions="last")
    )
    if any(item.reads[0] != item.n_prompt - 1 for item in effects.items):
        raise ValueError(
            "Some answers start with a bare space token, so they are not predicted at the last "
            "prompt token."
        )
    layers = range(net.n_layers)
    direct = compute(runner, _direct, effects.items, [()])["direct"][0]
    zeroed = [(UserHook(net.hook_name(layer, "mlp"), _zero_last),) for layer in layers]
    by_head = compute(
        runner, likelihoods, effects.items, [(), *(effects.condition([head]) for head in net.heads)]
    )["log_prob"]
    by_mlp = likelihoods(runner, effects.items, runner.plans([(), *zeroed]))["log_prob"]
    lost = [values[0] - values[1:] for values in map(effects.from_log_probs, (by_head, by_mlp))]
    components = pd.DataFrame(
        [(str(head), *head) for head in net.heads]
        + [(f"MLP {layer}", layer, None) for layer in layers],
        columns=["component", "layer", "head"],
    ).astype({"head": "Int64"})
    rows = long_form(
        [components, example_index(tasks)],
        direct_effect=effects.from_log_probs(direct.T),
        ablation_effect=np.vstack(lost),
    )
    top = (
        rows.groupby("component")[["direct_effect", "ablation_effect"]]
        .mean()
        .nlargest(3, "direct_effect")
    )
    findings = [
        f"{name} writes {row.direct_effect:+.2f} toward the answer, and zeroing it loses "
        f"{row.ablation_effect:+.2f}."
        for name, row in top.iterrows()
    ]
    return record(
        "attribution",
        rows,
        runner,
        tasks,
        {},
        {"ablation": "zero, at the last prompt token"},
        findings=findings,
    )


def _zero_last(output: Tensor, hook: Any) -> Tensor:
    return torch.cat([output[:, :-1], torch.zeros_like(output[:, -1:])], dim=1)


def _direct(runner: Runner, items: Sequence[Item], plans: Sequence[Plan]) -> Arrays:
    """Each head's, then each MLP's, contribution to the logit of each item's target."""
    net = runner.net
    require_lens(runner, plans)
    tolerance = 0.1 if net.dtype.itemsize < 4 else 2e-3

    def require(parts: Tensor, whole: Tensor, constant: Tensor | float, what: str) -> None:
        if (parts + constant - whole).norm() > tolerance * (whole.norm() + parts.norm()):
            raise ValueError(
                f"{what} of {net.name} is not a sum of its parts, so it has no direct attribution."
            )

    def read(state: Pass) -> dict[str, Tensor]:
        final, targets = (
            state.per_read(state.final),
            [item.targets[0] for item in state.batch.items],
        )
        direction = logit_directions(net, final, torch.tensor(targets))
        logits = state.per_read(state.logits())[range(len(targets)), targets]
        require(
            (direction * final).sum(-1).cpu(),
            logits.cpu(),
            net.unembed(0 * final[:1])[0, targets].cpu(),
            "The logit",
        )
        heads, mlps = [], []
        for layer in range(net.n_layers):
            z, attn, mlp = (
                state.per_read(state.states[site, layer]).float().to(direction.device)
                for site in ("z", "attn", "mlp")
            )
            out = weights.read(net, (layer, "o")).float().to(direction.device)
            require(
                z.flatten(1) @ out.T,
                attn,
                weights.output_bias(net, layer).to(attn),
                "The attention output",
            )
            heads.append(
                einsum(
                    z,
                    rearrange(direction @ out, "r (h d) -> r h d", d=net.d_head),
                    "r h d, r h d -> r h",
                )
            )
            mlps.append((mlp * direction).sum(-1, keepdim=True))
        return {"direct": torch.cat(heads + mlps, dim=1)}

    return runner.measure(items, plans, read, ["z", "attn", "mlp"])
