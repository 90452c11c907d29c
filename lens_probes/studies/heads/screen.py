"""Estimate every head's effect from one gradient pass.

To first order, ablating a head changes any f by Σ ∂f/∂z · (z ablated − z). KL has no gradient at
the clean point, so it takes the second-order term ½ δᵀFδ, with F the Fisher matrix of the output:
for a random v with covariance F, that is the expectation of ½ (v · δ)². The angle is
estimated with the right singular vectors held fixed, which is good where they stand well apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from lens_probes.data.items import Item
from lens_probes.engine.batches import Batch
from lens_probes.engine.gradients import Trace, traced
from lens_probes.engine.memory import is_out_of_memory
from lens_probes.engine.passes import final_stage, stages_at
from lens_probes.engine.plan import Plan
from lens_probes.engine.progress import step_name
from lens_probes.engine.runner import Arrays, Runner, require_finite
from lens_probes.engine.scoring import divergence
from lens_probes.readouts.metrics import of_outputs, weighted_targets
from lens_probes.readouts.record import name_of


@step_name("Screening heads")
def slopes(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    objective: Literal["log_prob", "logit_contrast", "prob_contrast", "kl", "output", "projection"],
    metric: Any = None,
    from_clean: bool = False,
    directions: np.ndarray | None = None,
) -> Arrays:
    """The first-order `change` of k objectives, as `[plan, item, head, k]`, and their `level`.

    The first plan is the starting point. Each other adds the ablation of all heads of one layer,
    whose outputs do not depend on each other. `"log_prob"` is summed over an item's targets.
    A contrast weighs its targets, and `"output"` is a `metric` of the whole distribution.
    """
    net, route = runner.net, runner.route(plans)
    if route.own_head or not runner.checks.replays():
        cause = runner.checks.replays().problem or "its output is not that of the lens"
        raise ValueError(f"Screening does not work on {net.name}: {cause}. Leave out screen=.")
    layers, last = net.attention_layers, final_stage(net)

    def work(batch_items: list[Item]) -> tuple[Tensor, Tensor]:
        clean_log_probs = None
        if from_clean and objective in ("kl", "output"):
            (clean,) = runner.passes(Batch(batch_items, share=route.share), [Plan()], route)
            clean_log_probs = clean.per_read(clean.log_probs)
        batch = Batch(batch_items, share=route.share, apart=True)
        with traced(net, batch, plans[0], [*stages_at("z", layers), last]) as trace:
            final = trace.values[last].flatten(0, -2)[batch.nodes.to(trace.values[last].device)]
            if directions is not None:
                level, sums = _projections(trace, final, directions)
            else:
                level, sums = _objectives(trace, final, objective, metric, clean_log_probs)
            gradients = [
                dict(zip(layers, trace.gradients(total, "z", layers), strict=True))
                for total in sums
            ]
            change = torch.zeros(len(plans), len(batch_items), net.n_heads, len(sums))
            for index, plan in enumerate(plans[1:], 1):
                change[index] = _first_order_change(trace, plan, plans[0], gradients)
        require_finite(change.transpose(0, 1), batch_items)
        return level.detach().float().cpu(), change

    order, levels, changes = [], [], []
    with runner.progress(len(items), "Screening heads") as bar:
        batches = runner.batches(items, work, share=False, pad=route.pad, apart=True)
        for indices, (level, change) in batches:
            order += indices
            levels.append(level)
            changes.append(change)
            bar.update(len(indices))
    back = np.argsort(order)
    return {
        "level": np.repeat(torch.cat(levels).numpy()[None, back], len(plans), 0),
        "change": torch.cat(changes, dim=1).numpy()[:, back],
    }


def _first_order_change(
    trace: Trace, plan: Plan, base: Plan, gradients: list[dict[int, Tensor]]
) -> Float[Tensor, "item head objective"]:
    """Σ ∂f/∂z · (z ablated − z) for each head of the layer that a plan adds to the base."""
    layer = _layer_of(trace, plan, base)
    moved = (trace.heads_under(plan, layer) - trace.values["z", layer].detach()).float()
    pattern = "item pos head d, item pos head d -> item head"
    return torch.stack([einsum(of[layer].float(), moved, pattern) for of in gradients], -1).cpu()


def _layer_of(trace: Trace, plan: Plan, base: Plan) -> int:
    """The layer that a plan adds to the base."""

    def differs(layer: int) -> bool:
        if plan.hooks:  # A user's hook does not say where it acts, so run it and see.
            return not torch.equal(trace.heads_under(plan, layer), trace.values["z", layer])
        return plan.at(layer).key != base.at(layer).key

    layers = trace.net.attention_layers
    return next(filter(differs, layers), layers[0])


Objectives = tuple[Tensor, list[Float[Tensor, ""]]]  # Each item's level, and sums to differentiate.


def _projections(
    trace: Trace, final: Float[Tensor, "row d_model"], directions: np.ndarray
) -> Objectives:
    normed = trace.net.normalise(final).float()[trace.batch.read_row]
    projections = normed @ torch.tensor(directions).to(normed)
    return projections, list(projections.sum(0))


def _objectives(
    trace: Trace,
    final: Float[Tensor, "row d_model"],
    objective: str,
    metric: Any,
    clean: Tensor | None,
) -> Objectives:
    """Items do not interact, so one gradient of their sum serves them all."""
    batch, logits = trace.batch, trace.net.unembed(final)
    if objective == "kl":
        return _divergence(batch, logits[batch.read_row], clean)
    if objective == "output":
        return _of_output(batch, logits[batch.read_row], metric, clean)
    targets, weights = weighted_targets(batch)
    terms = logits.log_softmax(-1)[batch.read_row, targets].cpu()
    if objective != "log_prob":
        terms = weights * (terms.exp() if objective == "prob_contrast" else terms)
    return torch.zeros(len(batch.items)).index_add(0, batch.read_item, terms), [terms.sum()]


def _of_output(
    batch: Batch, logits: Float[Tensor, "item vocab"], metric: Any, clean: Tensor | None
) -> Objectives:
    log_probs = logits.log_softmax(-1)
    try:
        start = log_probs.detach() if clean is None else clean
        values = of_outputs(metric, start, log_probs, batch.items)
        by_logits, by_log_probs = torch.autograd.grad(
            values.sum(), [logits, log_probs], retain_graph=True
        )
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"The screen needs a metric that PyTorch can differentiate, and {name_of(metric)} is "
            f"not one ({str(error).rstrip('.')}). Leave out screen=."
        ) from error
    # At a distance's minimum, all that is left of the slope is rounding, which must rank nothing.
    is_flat = by_logits.norm() <= 1e-4 * by_log_probs.norm()
    return values, [0 * values.sum() if is_flat else values.sum()]


def _divergence(
    batch: Batch, logits: Float[Tensor, "item vocab"], clean: Tensor | None
) -> Objectives:
    log_probs = logits.log_softmax(-1)
    # Random signs scaled by √p, less their mean under p, have the Fisher matrix as covariance.
    probs = log_probs.detach().exp()
    coins = np.stack(
        [
            np.random.default_rng(item.ids).integers(2, size=probs.shape[1], dtype=np.int8)
            for item in batch.items
        ]
    )
    noise = probs.sqrt() * (2 * torch.from_numpy(coins).to(probs) - 1)
    fisher = ((noise - probs * noise.sum(-1, keepdim=True)) * logits).sum()
    if clean is None:
        return torch.zeros(len(probs)), [fisher]
    return divergence(clean, log_probs.detach()), [fisher, ((probs - clean.exp()) * logits).sum()]
