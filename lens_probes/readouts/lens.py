"""The logit lens: decode every layer as if it were the last."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Example, Task
from lens_probes.data.tasks import as_task, as_tasks
from lens_probes.data.tokens import Encoder, Item, labelled
from lens_probes.engine.passes import Pass
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Condition, Runner, RunOptions
from lens_probes.engine.scoring import chunks, divergence, per_item, score
from lens_probes.interventions.conditions import Interventions, as_conditions
from lens_probes.jobs.pieces import compute
from lens_probes.models.network import Model, Network
from lens_probes.readouts.likelihood import scorable
from lens_probes.readouts.record import example_index, long_form, record
from lens_probes.readouts.tuned_lens import TunedLens
from lens_probes.results.result import Result

Stage = tuple[str, int]  # A site and a layer.


def logit_lens(
    model: Model,
    examples: Any,
    interventions: Interventions = None,
    *,
    site: Literal["post", "mid", "both"] = "post",
    scoring: Literal["first_token", "whole_answer"] = "first_token",
    top_k: int = 5,
    kl: bool = False,
    lens: TunedLens | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Read the answer off every layer, through the model's final norm and output head.

    Layer l is the residual stream after block l, so the last layer is the model's output.

    Rows: `condition, task, example, layer, site`, and

    - `prob`, `rank`: of the gold answer. Rank 1 is the top token.
    - `correct`, `in_top_k`: whether any accepted answer has rank 1, or at most `top_k`.
    - `logit_diff`: the gold answer minus the other choice that the clean model's output prefers.
      It is NaN without another choice.
    - `delta_p`: 100 · (`prob` − the clean `prob` at the same layer).

    `tables["tokens_used"]` holds each prompt's token ids and the answer's scored ones.

    Args:
        site: `"mid"` reads between each block's attention and its MLP; `"both"` reads both.
        scoring: `"whole_answer"` feeds the answer's tokens, multiplies their probabilities and
            takes their worst rank.
        kl: Add `kl`, KL(clean ‖ intervened) of each layer's lens, in nats.
        lens: A tuned lens, to translate each layer before it is decoded.
    """
    one_of("site", site, ("post", "mid", "both"))
    one_of("scoring", scoring, ("first_token", "whole_answer"))
    at_least(1, top_k=top_k)
    conditions, tasks = as_conditions(interventions), as_tasks(examples)
    runner = Runner(model, **options)
    rows, used, doubts = lens_rows(
        runner, tasks, conditions, site=site, scoring=scoring, top_k=top_k, kl=kl, lens=lens
    )
    settings = {"scoring": scoring, "top_k": top_k, "lens": "logit" if lens is None else repr(lens)}
    return record(
        "lens",
        rows,
        runner,
        tasks,
        conditions,
        settings,
        tables={"tokens_used": used},
        doubts=doubts,
    )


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
    """
    conditions, task = as_conditions(interventions), as_task(prompt)
    if len(task) != 1:
        raise ValueError(
            f"top_tokens shows one prompt, and {task.name} has {len(task)}. Pass task[0]."
        )
    runner = Runner(model, **options)
    (item,) = runner.encoder.prompts([task])
    stages = _stages(runner.net, "post", lens)
    items = [replace(item, reads=tuple(range(len(item.ids))))]
    arrays = compute(runner, _tops, items, list(conditions.values()), stages=stages, lens=lens)
    words = np.vectorize(lambda token: runner.encoder.decode([token]), otypes=[object])
    places = {
        "task": task.name,
        "example": 0,
        "position": range(len(item.ids)),
        "token": words(item.ids),
    }
    axes: Any = [{"condition": list(conditions)}, places, {"layer": range(len(stages))}]
    rows = long_form(axes, top_token=words(arrays["token"][:, 0]), prob=arrays["prob"][:, 0])
    return record("tokens", rows, runner, [task], conditions, {})


def lens_rows(
    runner: Runner,
    tasks: Sequence[Task],
    conditions: Mapping[str, Condition],
    *,
    site: str = "post",
    scoring: str = "first_token",
    top_k: int = 5,
    kl: bool = False,
    lens: TunedLens | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The rows, the tokens used, and any doubts."""
    scorable(tasks)
    stages = _stages(runner.net, site, lens)
    # The output is always read, since it decides which other choice is the strongest.
    read = list(dict.fromkeys([*stages, ("post", runner.net.n_layers - 1)]))
    options = [
        candidates(runner.encoder, e, label, whole=scoring == "whole_answer")
        for e, label in labelled(tasks)
    ]
    items = [item for answers, rivals in options for item in answers + rivals]
    arrays = compute(
        runner, _scores, items, list(conditions.values()), stages=read, lens=lens, kl=kl
    )
    log_prob, rank = arrays["log_prob"], arrays["rank"]
    golds, best, diffs, first = [], [], [], 0
    for answers, rivals in options:
        split, end = first + len(answers), first + len(answers) + len(rivals)
        rival = log_prob[:, split + log_prob[0, split:end, -1].argmax()] if rivals else np.nan
        golds.append(first)
        best.append(rank[:, first:split].min(1))
        diffs.append(log_prob[:, first] - rival)
        first = end
    prob, best_rank = np.exp(log_prob[:, golds]), np.stack(best, 1)
    columns = {
        "prob": prob,
        "rank": rank[:, golds].astype(int),
        "correct": best_rank == 1,
        "in_top_k": best_rank <= top_k,
        "logit_diff": np.stack(diffs, 1),
        "delta_p": 100 * (prob - prob[0]),
    } | ({"kl": arrays["kl"][:, golds]} if kl else {})
    layers = {"layer": [layer for _, layer in stages], "site": [name for name, _ in stages]}
    axes: Any = [{"condition": list(conditions)}, example_index(tasks), layers]
    rows = long_form(axes, **{name: values[..., : len(stages)] for name, values in columns.items()})
    used = example_index(tasks).assign(
        prompt_ids=[list(items[i].prompt) for i in golds],
        answer_ids=[list(items[i].targets) for i in golds],
    )
    wrong = [
        sum(c.strip() not in {a.strip() for a in e.answers} for c in e.choices)
        for e, _ in labelled(tasks)
    ]
    clashes = sum(len(rivals) < count for (_, rivals), count in zip(options, wrong, strict=True))
    doubts = [
        f"In {clashes} examples a wrong choice starts with the answer's token, so the first token "
        "cannot tell them apart. Use scoring='whole_answer'."
    ] * bool(clashes)
    return rows, used, doubts


def candidates(
    encoder: Encoder, example: Example, label: str, *, whole: bool = False
) -> tuple[list[Item], list[Item]]:
    """Items for the accepted answers, gold first, and for the choices that differ from them all."""
    if "continuation" in example.meta and not whole:
        raise ValueError(
            f"The choices of {label} change the context, not the answer. Use evaluate, or "
            "scoring='whole_answer'."
        )
    items = encoder.answers(example, [*example.answers, *example.choices], label)
    items = items if whole else [encoder.first_token(item) for item in items]
    answers = list(dict.fromkeys(items[: len(example.answers)]))
    return answers, [item for item in items[len(example.answers) :] if item not in answers]


def _stages(net: Network, site: str, lens: TunedLens | None) -> list[Stage]:
    if lens is not None:
        if not isinstance(lens, TunedLens):
            raise TypeError("lens must come from train_tuned_lens or load_tuned_lens.")
        if site != "post":
            raise ValueError(
                "A tuned lens has no translators between attention and MLP. Use site='post'."
            )
        lens.check(net)
    stages = [
        (name, layer)
        for layer in range(net.n_layers)
        for name in (("mid", "post") if site == "both" else (site,))
    ]
    for name, layer in stages:
        net.hook_name(layer, name)
    return stages


def _decoder(
    net: Network, lens: TunedLens | None, states: Mapping[Stage, Tensor], stages: Sequence[Stage]
) -> Callable[[slice], Float[Tensor, "row vocab"]]:
    """Logits for any run of the stages' rows, end to end, so that a few prompts still fill a product."""
    parts = [states[s] if lens is None else lens.translate(states[s], s[1]) for s in stages]
    resid = torch.cat([part.to(parts[-1].device) for part in parts])
    return lambda rows: net.unembed(resid[rows])


def require_lens(runner: Runner, plans: Sequence[Plan]) -> None:
    runner.checks.require_lens()
    if runner.route(plans)[2]:
        raise ValueError(
            "The lens cannot see a hook after the last block. Hook the last block's "
            "hook_resid_post."
        )


def _scores(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    stages: list[Stage],
    lens: TunedLens | None,
    kl: bool,
) -> Arrays:
    require_lens(runner, plans)
    clean: dict[Stage, Tensor] = {}
    scores: dict[Stage, dict[str, Tensor]] = {}

    def read(state: Pass) -> dict[str, Tensor]:
        if state.condition == 0:
            clean.update(state.states)
        batch, changed = state.batch, [stage for stage in stages if stage[1] >= state.start]
        if changed:
            logits_of = _decoder(runner.net, lens, state.states, changed)
            found = score(batch, logits_of, len(changed))
            if kl:
                by_row = torch.zeros(len(changed) * len(batch.nodes))
                clean_of = _decoder(runner.net, lens, clean, changed)
                for rows in chunks(len(by_row)) if state.condition else ():
                    pair = clean_of(rows).log_softmax(-1), logits_of(rows).log_softmax(-1)
                    by_row[rows] = divergence(*pair).cpu()
                found["kl"] = per_item(
                    batch, state.per_read(by_row.view(len(changed), -1).T), "sum"
                )
            for index, stage in enumerate(changed):
                scores[stage] = {name: values[:, index] for name, values in found.items()}
        return {
            name: torch.stack([scores[stage][name] for stage in stages], 1)
            for name in scores[stages[0]]
        }

    return runner.measure(items, plans, read, {site for site, _ in stages})


def _tops(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    stages: list[Stage],
    lens: TunedLens | None,
) -> Arrays:
    require_lens(runner, plans)

    def read(state: Pass) -> dict[str, Tensor]:
        logits_of = _decoder(runner.net, lens, state.states, stages)
        tops = [
            logits_of(rows).softmax(-1).max(-1) for rows in chunks(len(stages) * len(state.final))
        ]
        return {
            name: torch.cat([top[part] for top in tops]).view(len(stages), -1).T[None]
            for part, name in enumerate(("prob", "token"))
        }

    return runner.measure(items, plans, read, ["post"])
