"""What each component writes toward the answer, beside what is lost without it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from lens_probes.data.items import Item
from lens_probes.data.tasks import as_tasks
from lens_probes.engine.entry import uses_model
from lens_probes.engine.passes import Pass, stages_at
from lens_probes.engine.plan import Plan
from lens_probes.engine.progress import step_name
from lens_probes.engine.runner import Arrays, Runner, RunOptions
from lens_probes.interventions.heads import scale_heads
from lens_probes.interventions.layers import ablate_layers
from lens_probes.jobs.pieces import compute
from lens_probes.models import weights
from lens_probes.models.linearise import logit_directions
from lens_probes.models.network import Model, Network
from lens_probes.readouts.lens_decoding import require_lens
from lens_probes.readouts.record import example_index, long_form, record_effects
from lens_probes.results.result import Result
from lens_probes.studies.heads.effects import Effects


@uses_model
def attribute_logits(model: Model, examples: Any, **options: Unpack[RunOptions]) -> Result:
    """Direct logit attribution for every head and MLP, beside the effect of zeroing it.

    `direct_effect` is the component's output at the last prompt token, projected on the logit
    difference with the final norm's scale held fixed. `ablation_effect` is the logit difference
    that is lost when that same output is zeroed and the later layers run again. Where the first is
    much larger than the second, later components make up for the loss: self-repair.

    Rows: `component, layer, head` (missing for an MLP), `task, example, direct_effect,
    ablation_effect`. The examples need a wrong choice.

    >>> examples = [lp.Example("The capital of Peru is", ["Lima"], ["Lima", "Rome"])]
    >>> figure = lp.attribute_logits(model, examples).plot()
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
    direct = compute(runner, _direct, effects.items, [()])["direct"][0]
    mlp_layers = _mlp_layers(net)
    without_heads = [effects.condition([head]) for head in net.heads]
    without_mlps = [(ablate_layers(layer, positions="last"),) for layer in mlp_layers]
    ablated = effects.under([*without_heads, *without_mlps])
    lost = (ablated["clean"] - ablated["value"]).to_numpy()
    components = pd.DataFrame(
        [(str(head), *head) for head in net.heads]
        + [(f"MLP {layer}", layer, None) for layer in mlp_layers],
        columns=["component", "layer", "head"],
    ).astype({"head": "Int64"})
    rows = long_form(
        [components, example_index(tasks)],
        direct_effect=effects.from_log_probs(direct.T),
        ablation_effect=lost.reshape(len(components), -1),
    )
    settings = {"ablation": "zero, at the last prompt token"}
    return record_effects("attribution", rows, runner, tasks, {}, settings, doubts=effects.doubts())


def _mlp_layers(net: Network) -> list[int]:
    return [layer for layer in range(net.n_layers) if net.has(layer, "mlp")]


@step_name("Taking direct effects")
def _direct(runner: Runner, items: Sequence[Item], plans: Sequence[Plan]) -> Arrays:
    """Each head's, then each MLP's, contribution to the logit of each item's target."""
    net = runner.net
    require_lens(runner, plans)
    mlps = stages_at("mlp", _mlp_layers(net))

    def read(clean: Pass) -> dict[str, Tensor]:
        direction = _target_direction(clean)
        contributions = [_of_heads(clean, layer, direction) for layer in net.attention_layers]
        for stage in mlps:
            output = clean.per_read(clean.states[stage]).to(direction)
            contributions.append((output * direction).sum(-1, keepdim=True))
        return {"direct": torch.cat(contributions, dim=1)}

    attention = stages_at("z", net.attention_layers) + stages_at("attn", net.attention_layers)
    return runner.measure(items, plans, read, attention + mlps)


def _target_direction(clean: Pass) -> Float[Tensor, "item d_model"]:
    """The direction in the residual stream that raises each item's target logit."""
    net, final = clean.net, clean.per_read(clean.final)
    targets = [item.targets[0] for item in clean.batch.items]
    direction = logit_directions(net, final, torch.tensor(targets))
    logits = clean.per_read(clean.logits())[range(len(targets)), targets]
    constant = net.unembed(0 * final[:1])[0, targets]
    _require_sum(net, (direction * final).sum(-1).cpu(), constant.cpu(), logits.cpu(), "The logit")
    return direction


def _of_heads(
    clean: Pass, layer: int, direction: Float[Tensor, "item d_model"]
) -> Float[Tensor, "item head"]:
    net = clean.net
    z, written = (clean.per_read(clean.states[site, layer]).to(direction) for site in ("z", "attn"))
    output, bias = weights.read(net, (layer, "o")).to(direction), net.output_bias(layer)
    constant = 0.0 if bias is None else bias.data.to(direction)
    _require_sum(net, z.flatten(1) @ output.T, constant, written, "The attention output")
    by_head = rearrange(direction @ output, "item (head d) -> item head d", head=net.n_heads)
    return einsum(z, by_head, "item head d, item head d -> item head")


def _require_sum(
    net: Network, summed: Tensor, constant: Tensor | float, actual: Tensor, what: str
) -> None:
    tolerance = 0.1 if net.dtype.itemsize < 4 else 2e-3
    if (summed + constant - actual).norm() > tolerance * (actual.norm() + summed.norm()):
        raise ValueError(
            f"{what} of {net.name} is not a sum of its parts, so it has no direct attribution."
        )
