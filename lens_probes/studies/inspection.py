"""What pruning does inside the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from lens_probes.arguments import at_least
from lens_probes.data.items import Item
from lens_probes.data.tasks import as_tasks
from lens_probes.engine.entry import uses_model
from lens_probes.engine.passes import Pass, stages_at
from lens_probes.engine.plan import Plan
from lens_probes.engine.progress import step_name
from lens_probes.engine.runner import Arrays, Condition, Runner, RunOptions
from lens_probes.interventions.heads import scale_heads
from lens_probes.interventions.pruning.weights import Weights
from lens_probes.jobs.pieces import compute
from lens_probes.models import weights
from lens_probes.models.matrices import ATTENTION_ROLES
from lens_probes.models.network import Model, Network
from lens_probes.readouts.lens import read_lens
from lens_probes.readouts.metrics import Metric
from lens_probes.readouts.record import record
from lens_probes.results.result import Result
from lens_probes.studies.heads.effects import Ablation, Effects
from lens_probes.studies.heads.sweep import sweep_rows

_TOP = 10


@uses_model
def inspect_pruning(
    model: Model,
    examples: Any,
    pruned: Weights | Mapping[str, Weights],
    *,
    metric: Metric = "kl",
    ablate: Ablation = scale_heads,
    screen: int | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Look at pruning from inside: layer by layer, and head by head.

    The rows are those of `logit_lens`, with `kl` from the dense model. `tables["heads"]` has

    - `head_sparsity`: the share of zeros in the head's slices of the Q, K, V and O matrices;
    - `output_change`: ‖pruned − dense‖ / ‖dense‖ of what the head writes to the residual stream at
      the last prompt token, over all examples;
    - `effect_dense`, `effect_pruned`: the head's effect in a sweep of each model, with `metric`,
      `ablate` and `screen` as in `sweep_heads`. `tables["correlation"]` has their Spearman
      correlation.

    >>> examples = lp.load_task("capitals", limit=4)
    >>> result = lp.inspect_pruning(model, examples, lp.prune(model, "magnitude"))
    >>> figure = result.plot("importance")
    """
    at_least(1, screen=screen)
    prunings = _by_name(pruned)
    tasks, runner = as_tasks(examples), Runner(model, **options)
    net = runner.net
    head_sparsity = {name: _head_sparsity(net, each) for name, each in prunings.items()}
    conditions: dict[str, Condition] = {"clean": ()}
    conditions |= {name: (each,) for name, each in prunings.items()}
    effects = Effects(runner, tasks, metric, ablate)

    lens = read_lens(runner, tasks, conditions, stages_at("post", range(net.n_layers)), kl=True)
    prompts = runner.encoder.prompts(tasks)
    squares = compute(runner, _output_changes, prompts, list(conditions.values()))
    dense_size = squares["size"][0].sum(0).clip(min=1e-30)
    dense = _head_effects(effects, screen)
    tables = []
    for index, name in enumerate(prunings, 1):
        sparse = _head_effects(effects.on_top_of(conditions[name]), screen)
        table = pd.DataFrame(net.heads).assign(
            condition=name,
            head_sparsity=head_sparsity[name],
            output_change=np.sqrt(squares["change"][index].sum(0) / dense_size).flatten(),
            effect_dense=dense["effect"].to_numpy(),
            effect_pruned=sparse["effect"].to_numpy(),
            any_estimate=(dense["estimated"] | sparse["estimated"]).to_numpy(),
        )
        tables.append(table)

    correlation = pd.DataFrame(map(_agreement, tables))
    settings = {
        "metric": effects.name,
        "screen": screen,
        "ablation": repr(effects.condition(net.heads[:1])),
    }
    return record(
        "inside",
        lens.rows,
        runner,
        tasks,
        conditions,
        settings,
        tables={"heads": pd.concat(tables, ignore_index=True), "correlation": correlation},
        findings=list(map(_finding, tables, correlation.itertuples())),
        doubts=lens.doubts,
    )


def _by_name(pruned: Any) -> dict[str, Weights]:
    named = dict(pruned) if isinstance(pruned, Mapping) else {"pruned": pruned}
    if not named or "clean" in named or not all(isinstance(w, Weights) for w in named.values()):
        raise TypeError(
            "pruned must come from prune or load_weights, or map names other than 'clean' to such."
        )
    return named


def _head_effects(effects: Effects, screen: int | None) -> pd.DataFrame:
    rows = sweep_rows(effects, effects.runner.net.heads, screen)
    rows["effect"] = rows["value"] - rows["clean"]
    return rows.groupby(["layer", "head"]).agg({"effect": "mean", "estimated": "any"})


def _agreement(heads: pd.DataFrame) -> dict[str, Any]:
    """How far the heads keep their importance."""
    dense, sparse = heads["effect_dense"], heads["effect_pruned"]
    kept = dense.abs().nlargest(_TOP).index.intersection(sparse.abs().nlargest(_TOP).index)
    return {
        "condition": heads["condition"].iloc[0],
        "spearman": float(stats.spearmanr(dense, sparse).statistic),
        "top_10_kept": len(kept),
    }


def _finding(heads: pd.DataFrame, agreement: Any) -> str:
    caveat = ", mostly from estimates" if heads["any_estimate"].mean() > 0.5 else ""
    return (
        f"After {agreement.condition}, the heads' effects have rank correlation "
        f"{agreement.spearman:.2f} with the dense model's{caveat}, and {agreement.top_10_kept} of "
        f"the top {min(_TOP, len(heads))} heads remain there."
    )


def _head_sparsity(net: Network, pruned: Weights) -> Float[np.ndarray, "head"]:
    """The mean, over Q, K, V and O, of the share of zeros in each head's slice."""
    by_layer = []
    for layer in net.attention_layers:
        zeros = {
            role: pruned.matrices.get((layer, role), weights.read(net, (layer, role))).cpu() == 0
            for role in ATTENTION_ROLES
        }
        zeros["o"] = zeros["o"].T
        n_kv_heads = net.n_heads * len(zeros["v"]) // len(zeros["o"])  # Query heads may share them.
        shares = []
        for role, is_zero in zeros.items():
            n_slices = n_kv_heads if role in "kv" else net.n_heads
            share = is_zero.float().reshape(n_slices, -1).mean(1)
            shares.append(share.repeat_interleave(net.n_heads // n_slices))
        by_layer.append(torch.stack(shares).mean(0))
    return torch.cat(by_layer).numpy()


@step_name("Comparing the heads' outputs")
def _output_changes(runner: Runner, items: Sequence[Item], plans: Sequence[Plan]) -> Arrays:
    """Squared norms of what each head writes (`size`), and of its `change` from the clean run."""
    net = runner.net

    def written(this_pass: Pass, layer: int) -> Float[Tensor, "row head d_model"]:
        z, slot = this_pass.states["z", layer].float(), (layer, "o")
        output = plans[this_pass.condition].weights.get(slot, weights.read(net, slot)).to(z)
        by_head = rearrange(output, "model (head d) -> head d model", head=net.n_heads)
        return einsum(z, by_head, "row head d, head d model -> row head model")

    def read(this_pass: Pass) -> dict[str, Tensor]:
        sizes, changes = [], []
        for layer in net.attention_layers:
            now, clean = written(this_pass, layer), written(this_pass.clean, layer)
            sizes.append(now.square().sum(-1).cpu())
            changes.append((now - clean).square().sum(-1).cpu())
        return {
            "size": this_pass.per_read(torch.stack(sizes, 1)),
            "change": this_pass.per_read(torch.stack(changes, 1)),
        }

    return runner.measure(items, plans, read, stages_at("z", net.attention_layers))
