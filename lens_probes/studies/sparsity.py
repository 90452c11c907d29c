"""What pruning costs at each sparsity, and what it does inside the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange, reduce
from scipy import stats
from torch import Tensor

from lens_probes.arguments import at_least
from lens_probes.data.tasks import as_tasks
from lens_probes.data.tokens import Item
from lens_probes.engine.passes import Pass
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Condition, Runner, RunOptions
from lens_probes.interventions.heads import scale_heads
from lens_probes.interventions.pruning.prune import prune
from lens_probes.interventions.pruning.pruners import Method, as_methods, as_sparsity
from lens_probes.interventions.pruning.weights import Weights
from lens_probes.jobs.pieces import compute
from lens_probes.models import weights
from lens_probes.models.network import Model, Network
from lens_probes.readouts import likelihood
from lens_probes.readouts.lens import lens_rows
from lens_probes.readouts.record import record
from lens_probes.results.result import Result
from lens_probes.studies.heads.effects import Ablation, Effects, Metric
from lens_probes.studies.heads.sweep import sweep_rows


def sweep_sparsity(
    model: Model,
    tasks: Any,
    text: Any = None,
    *,
    methods: Sequence[Method] = ("wanda", "sparsegpt"),
    sparsities: Sequence[float] = (0.2, 0.4, 0.5, 0.6),
    calibration: Any = None,
    samples: int = 128,
    length: int | None = None,
    limit: int | None = None,
    window: int | None = None,
    max_windows: int | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Zero-shot scores, and perplexity if `text` is given, against sparsity.

    Only one pruning is held at a time. Rows: those of `evaluate`, plus `method` and `sparsity`;
    the windows' losses are in `tables["perplexity"]`. The other arguments are those of `prune`,
    `evaluate` and `perplexity`.
    """
    methods = as_methods(methods)
    if (
        not methods
        or not len(sparsities)
        or any(isinstance(as_sparsity(level), tuple) for level in sparsities)
    ):
        raise ValueError(
            "Give at least one method, and sparsities as fractions. For n:m, use prune."
        )
    loaded = as_tasks(tasks, limit=limit, names_only=True)
    runner = Runner(model, "hugging_face", **options)
    weights.require_unprocessed(runner.net)
    corpus = None if text is None else likelihood.text_windows(runner, text, window, max_windows)
    parts: dict[str, list[pd.DataFrame]] = {"rows": [], "perplexity": [], "sparsity": []}
    made, notes = {}, []
    steps: list[tuple[Any, float]] = [("clean", 0.0)]
    steps += [(m, s) for m in methods for s in sorted(set(sparsities))]
    for method, level in steps:
        name, conditions = "clean", dict[str, Condition]({"clean": ()})
        if method != "clean":
            name = f"{method} {level:g}"
            pruned = prune(
                model,
                method,
                calibration=calibration,
                sparsity=level,
                samples=samples,
                length=length,
                **options,
            )
            conditions, made[name] = {name: (pruned,)}, [repr(pruned)]
            parts["sparsity"].append(pruned.table.assign(condition=name))
            notes += [f"{name}: {note}" for note in pruned.notes]
            del pruned
        parts["rows"].append(
            likelihood.score_tasks(runner, loaded, conditions).assign(method=method, sparsity=level)
        )
        if corpus is not None:
            parts["perplexity"].append(
                likelihood.score_windows(runner, *corpus[:2], conditions).assign(
                    method=method, sparsity=level
                )
            )
    tables = {name: pd.concat(own, ignore_index=True) for name, own in parts.items() if own}
    rows = tables.pop("rows")
    settings = {"interventions": made} | (corpus[2] if corpus else {})
    data = loaded + ([corpus[0]] if corpus else [])
    result = record(
        "sparsity",
        rows,
        runner,
        data,
        {},
        settings,
        tables=tables,
        doubts=likelihood.score_doubts(rows, loaded),
    )
    result.warnings.extend(notes)
    return result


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
    """
    at_least(1, screen=screen)
    named = dict(pruned) if isinstance(pruned, Mapping) else {"pruned": pruned}
    if not named or "clean" in named or not all(isinstance(own, Weights) for own in named.values()):
        raise TypeError(
            "pruned must come from prune or load_weights, or map names other than 'clean' to such."
        )
    tasks, runner = as_tasks(examples), Runner(model, **options)
    net = runner.net
    conditions: dict[str, Condition] = {"clean": ()} | {name: (own,) for name, own in named.items()}
    effects = {
        name: Effects(runner, tasks, metric, ablate, reference=condition)
        for name, condition in conditions.items()
    }
    rows, _, doubts = lens_rows(runner, tasks, conditions, kl=True)
    norms = compute(
        runner, _output_changes, runner.encoder.prompts(tasks), list(conditions.values())
    )
    sweeps = {}
    for name, effect in effects.items():
        swept = sweep_rows(effect, net.heads, screen).assign(
            effect=lambda r: r["value"] - r["clean"]
        )
        sweeps[name] = swept.groupby(["layer", "head"]).agg(
            effect=("effect", "mean"), estimated=("estimated", "any")
        )
    dense, tables, correlations, findings = sweeps["clean"], [], [], []
    for index, (name, own) in enumerate(named.items(), 1):
        change = np.sqrt(norms["change"][index].sum(0) / norms["size"][0].sum(0).clip(min=1e-30))
        table = pd.DataFrame(net.heads).assign(
            condition=name,
            head_sparsity=_head_sparsity(net, own),
            output_change=change.flatten(),
            effect_dense=dense["effect"].to_numpy(),
            effect_pruned=sweeps[name]["effect"].to_numpy(),
            any_estimate=(dense["estimated"] | sweeps[name]["estimated"]).to_numpy(),
        )
        rho = float(stats.spearmanr(table["effect_dense"], table["effect_pruned"]).statistic)
        tops = [
            set(table[column].abs().nlargest(10).index)
            for column in ("effect_dense", "effect_pruned")
        ]
        kept = len(tops[0] & tops[1])
        tables.append(table)
        correlations.append((name, rho, kept))
        estimated = ", mostly from estimates" * bool(table["any_estimate"].mean() > 0.5)
        findings.append(
            f"After {name}, the heads' effects have rank correlation {rho:.2f} with the dense "
            f"model's{estimated}, and {kept} of the top {len(tops[0])} heads remain there."
        )
    extra = {
        "heads": pd.concat(tables, ignore_index=True),
        "correlation": pd.DataFrame(correlations, columns=["condition", "spearman", "top_10_kept"]),
    }
    settings = {
        "metric": effects["clean"].name,
        "screen": screen,
        "ablation": repr(effects["clean"].condition(net.heads[:1])),
    }
    return record(
        "inside",
        rows,
        runner,
        tasks,
        conditions,
        settings,
        tables=extra,
        findings=findings,
        doubts=doubts,
    )


def _head_sparsity(net: Network, pruned: Weights) -> np.ndarray:
    shares = []
    for layer in range(net.n_layers):
        total = torch.zeros(net.n_heads)
        for role in weights.ATTENTION:
            zeros = pruned.matrices.get((layer, role), weights.read(net, (layer, role))).cpu() == 0
            own = reduce(
                (zeros.T if role == "o" else zeros).float(),
                "(head d) i -> head",
                "mean",
                d=net.d_head,
            )
            total += own.repeat_interleave(
                net.n_heads // len(own)
            )  # Query heads may share K and V.
        shares.append(total / 4)
    return torch.cat(shares).numpy()


def _output_changes(runner: Runner, items: Sequence[Item], plans: Sequence[Plan]) -> Arrays:
    """Squared norms of each head's output (`size`) and of its difference from the first plan's."""
    net = runner.net
    dense: dict[tuple[str, int], Tensor] = {}

    def written(z: Tensor, plan: Plan, layer: int) -> Tensor:
        out = plan.weights.get((layer, "o"), weights.read(net, (layer, "o"))).to(z.device).float()
        return einsum(
            z.float(), rearrange(out, "m (h d) -> h d m", d=net.d_head), "r h d, h d m -> r h m"
        )

    def read(state: Pass) -> dict[str, Tensor]:
        if state.condition == 0:
            dense.update(state.states)
        sizes, changes = [], []
        for layer in range(net.n_layers):
            own = written(state.states["z", layer], plans[state.condition], layer)
            sizes.append(own.square().sum(-1).cpu())
            changes.append(
                (own - written(dense["z", layer], plans[0], layer)).square().sum(-1).cpu()
            )
        return {
            "size": state.per_read(torch.stack(sizes, 1)),
            "change": state.per_read(torch.stack(changes, 1)),
        }

    return runner.measure(items, plans, read, ["z"])
