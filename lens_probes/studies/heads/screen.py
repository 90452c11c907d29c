"""Estimate every head's effect from one gradient pass.

To first order, ablating a head changes any f by Σ ∂f/∂z · (z ablated − z). KL has no gradient at
the clean point, so it takes the second-order term ½ δᵀFδ, with F the Fisher matrix of the output:
for a random v with covariance F, that is the expectation of ½ (v · δ)². The angle is
estimated with the right singular vectors held fixed, which is good where they stand well apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from lens_probes.data.tokens import Item
from lens_probes.engine.batches import Batch
from lens_probes.engine.gradients import Trace, traced
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Runner, require_finite
from lens_probes.engine.scoring import divergence


def slopes(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    objective: Literal["log_prob", "kl", "projection"],
    from_clean: bool = False,
    directions: np.ndarray | None = None,
) -> Arrays:
    """The first-order `change` of k objectives, as `[plan, item, head, k]`, and their `level`.

    The first plan is the starting point. Each other adds the ablation of all heads of one layer,
    whose outputs do not depend on each other. For an item with two targets, `"log_prob"` is that
    of the first minus that of the second.
    """
    net = runner.net
    pack, pad, whole = runner.route(plans)
    if whole or not runner.checks.replays():
        raise ValueError(
            f"Screening does not work on {net.name} as it is hooked up. Leave out screen=."
        )
    layers, last = range(net.n_layers), ("post", net.n_layers - 1)

    def work(some: list[Item]) -> tuple[Tensor, Tensor]:
        batch = Batch(some, share=pack, apart=True)
        clean = None
        if from_clean and objective == "kl":
            (state,) = runner.passes(Batch(some, share=pack), [Plan()])
            clean = state.per_read(state.logits()).log_softmax(-1)
        with traced(net, batch, plans[0], [*(("z", layer) for layer in layers), last]) as trace:
            level, objectives = _objectives(trace, trace.read(*last), objective, clean, directions)
            gradients = [trace.gradients(total, "z", layers) for total in objectives]
            change = torch.zeros(len(plans), len(some), net.n_heads, len(objectives))
            for index, plan in enumerate(plans[1:], 1):
                layer = _layer_of(trace, plan, plans[0])
                moved = (trace.heads_under(plan, layer) - trace.values["z", layer].detach()).float()
                for k, by_layer in enumerate(gradients):
                    change[index, :, :, k] = einsum(
                        by_layer[layer].float(), moved, "b p h d, b p h d -> b h"
                    ).cpu()
        require_finite(change.transpose(0, 1), some)
        return level.detach().float().cpu(), change

    found = []
    with runner.progress(len(items), "screening") as bar:
        for indices, outcome in runner.batches(items, work, share=False, pad=pad):
            found.append((indices, *outcome))
            bar.update(len(indices))
    order = np.argsort([index for indices, _, _ in found for index in indices])
    level = torch.cat([part[1] for part in found]).numpy()[order]
    change = torch.cat([part[2] for part in found], dim=1).numpy()[:, order]
    return {"level": np.repeat(level[None], len(plans), 0), "change": change}


def _layer_of(trace: Trace, plan: Plan, base: Plan) -> int:
    """The layer that a plan adds to the base."""
    layers = range(trace.net.n_layers)
    if plan.hooks:  # Opaque, so see where it acts.
        moved = (
            i for i in layers if not torch.equal(trace.heads_under(plan, i), trace.values["z", i])
        )
    else:
        moved = (i for i in layers if plan.at(i).key != base.at(i).key)
    return next(moved, 0)


def _objectives(
    trace: Trace,
    final: Float[Tensor, "read d_model"],
    objective: str,
    clean: Tensor | None,
    directions: np.ndarray | None,
) -> tuple[Tensor, list[Float[Tensor, ""]]]:
    """Each item's level, and sums over the items to differentiate. Items do not interact."""
    net, batch = trace.net, trace.batch
    if directions is not None:
        normed = net.normalise(final).float()
        projections = normed @ torch.tensor(directions).to(normed)
        return projections, list(projections.sum(0))
    logits = net.unembed(final)
    log_probs = logits.log_softmax(-1)
    if objective == "log_prob":
        targets = [token for item in batch.items for token in item.targets]
        signs = torch.tensor([(-1) ** i for item in batch.items for i in range(len(item.targets))])
        chosen = signs * log_probs[range(len(targets)), targets].cpu()
        return torch.zeros(len(batch.items)).index_add(0, batch.read_item, chosen), [chosen.sum()]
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
