"""The logit lens: decode every layer as if it were the last."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Task
from lens_probes.data.tasks import as_task, as_tasks
from lens_probes.data.tokens import Item, labelled
from lens_probes.engine.entry import uses_model
from lens_probes.engine.passes import Pass, Stage, final_stage
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Condition, Runner, RunOptions
from lens_probes.engine.scoring import chunks, divergence, per_item, score
from lens_probes.interventions.conditions import Interventions, as_conditions
from lens_probes.jobs.pieces import compute
from lens_probes.models.network import Model
from lens_probes.readouts.candidates import Candidates, Scoring, candidates
from lens_probes.readouts.doubts import first_token_doubts, joining_doubts, unlikely_tasks
from lens_probes.readouts.fed import note_fed
from lens_probes.readouts.likelihood import scorable
from lens_probes.readouts.record import example_index, long_form, record
from lens_probes.readouts.tuned_lens import TunedLens
from lens_probes.results.result import Result


@uses_model
def logit_lens(
    model: Model,
    examples: Any,
    interventions: Interventions = None,
    *,
    site: Literal["post", "mid", "both"] = "post",
    scoring: Scoring = "first_token",
    top_k: int = 5,
    kl: bool = False,
    lens: TunedLens | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Read the answer off every layer, through the model's final norm and output head.

    Layer l is the residual stream after block l, so the last layer is the model's output.

    Rows: `condition, task, example, layer, site`, and

    - `prob`, `rank`: of the gold answer. Rank 1 is the top token, and ties go as in `argmax`.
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

    >>> examples = lp.load_task("capitals", limit=4)
    >>> result = lp.logit_lens(model, examples, {"no 1.2": lp.scale_heads("1.2")})
    >>> figure = result.plot("prob")
    """
    one_of("site", site, ("post", "mid", "both"))
    one_of("scoring", scoring, ("first_token", "whole_answer"))
    at_least(1, top_k=top_k)
    conditions, tasks = as_conditions(interventions), as_tasks(examples)
    runner = Runner(model, **options)
    reading = read_lens(
        runner, tasks, conditions, site=site, scoring=scoring, top_k=top_k, kl=kl, lens=lens
    )
    settings = {"scoring": scoring, "top_k": top_k, "lens": "logit" if lens is None else repr(lens)}
    return record(
        "lens",
        reading.rows,
        runner,
        tasks,
        conditions,
        settings,
        tables={"tokens_used": reading.tokens_used},
        doubts=reading.doubts,
    )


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
    stages = _stages(runner, "post", lens)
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


class LensReading(NamedTuple):
    rows: pd.DataFrame
    tokens_used: pd.DataFrame
    doubts: list[str]


def read_lens(
    runner: Runner,
    tasks: Sequence[Task],
    conditions: Mapping[str, Condition],
    *,
    site: str = "post",
    scoring: str = "first_token",
    top_k: int = 5,
    kl: bool = False,
    lens: TunedLens | None = None,
) -> LensReading:
    scorable(tasks)
    shown = _stages(runner, site, lens)
    # The output is always read, since it decides which rival is the strongest.
    stages = list(dict.fromkeys([*shown, final_stage(runner.net)]))
    by_example = [
        candidates(runner.encoder, example, label, whole=scoring == "whole_answer")
        for example, label in labelled(tasks)
    ]
    items = [item for answers, rivals in by_example for item in answers + rivals]
    scores = compute(
        runner, _scores, items, list(conditions.values()), stages=stages, lens=lens, kl=kl
    )
    columns = _columns(scores, by_example, top_k)
    layers = {"layer": [stage.layer for stage in shown], "site": [stage.site for stage in shown]}
    axes: Any = [{"condition": list(conditions)}, example_index(tasks), layers]
    rows = long_form(axes, **{name: values[..., : len(shown)] for name, values in columns.items()})
    tokens_used = example_index(tasks).assign(
        prompt_ids=[list(answers[0].prompt) for answers, _ in by_example],
        answer_ids=[list(answers[0].targets) for answers, _ in by_example],
    )
    golds = [answers[0] for answers, _ in by_example]
    note_fed(runner, golds)
    doubts = joining_doubts(
        runner, unlikely_tasks(tasks, golds, columns["prob"][0, :, -1].tolist())
    )
    if scoring == "first_token":
        doubts += first_token_doubts(runner.encoder, tasks, by_example)
    return LensReading(rows, tokens_used, doubts)


def require_lens(runner: Runner, plans: Sequence[Plan]) -> None:
    runner.checks.require_lens()
    if runner.route(plans).own_head:
        raise ValueError(
            "The lens cannot see a hook after the last block. Hook the last block's "
            "hook_resid_post."
        )


def _columns(scores: Arrays, by_example: Sequence[Candidates], top_k: int) -> Arrays:
    """From `[condition, item, stage]` to the result's columns, as `[condition, example, stage]`."""
    log_prob, rank = scores["log_prob"], scores["rank"]
    golds, best_ranks, logit_diffs, gold = [], [], [], 0
    for answers, rivals in by_example:
        first_rival, end = gold + len(answers), gold + len(answers) + len(rivals)
        rival_log_prob: Any = np.nan
        if rivals:  # The one that the clean model's output prefers.
            rival_log_prob = log_prob[:, first_rival + log_prob[0, first_rival:end, -1].argmax()]
        golds.append(gold)
        best_ranks.append(rank[:, gold:first_rival].min(1))
        logit_diffs.append(log_prob[:, gold] - rival_log_prob)
        gold = end
    prob, best_rank = np.exp(log_prob[:, golds]), np.stack(best_ranks, 1)
    columns = {
        "prob": prob,
        "rank": rank[:, golds].astype(int),
        "correct": best_rank == 1,
        "in_top_k": best_rank <= top_k,
        "logit_diff": np.stack(logit_diffs, 1),
        "delta_p": 100 * (prob - prob[0]),
    }
    if "kl" in scores:
        columns["kl"] = scores["kl"][:, golds]
    return columns


def _stages(runner: Runner, site: str, lens: TunedLens | None) -> list[Stage]:
    if lens is not None:
        if not isinstance(lens, TunedLens):
            raise TypeError("lens must come from train_tuned_lens or load_tuned_lens.")
        if site != "post":
            raise ValueError(
                "A tuned lens has no translators between attention and MLP. Use site='post'."
            )
        lens.check(runner.net)
    if site != "post":
        runner.checks.require_mid()
    sites = ("mid", "post") if site == "both" else (site,)
    return [Stage(name, layer) for layer in range(runner.net.n_layers) for name in sites]


def _decoder(
    this_pass: Pass, stages: Sequence[Stage], lens: TunedLens | None
) -> Callable[[slice], Float[Tensor, "row vocab"]]:
    """Logits for any slice of the stages' rows laid end to end, which keeps the products large."""
    resids = [this_pass.states[stage] for stage in stages]
    if lens is not None:
        resids = [lens.translate(r, stage.layer) for r, stage in zip(resids, stages, strict=True)]
    joined = torch.cat([resid.to(resids[-1].device) for resid in resids])
    return lambda rows: this_pass.net.unembed(joined[rows])


def _scores(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    stages: list[Stage],
    lens: TunedLens | None,
    kl: bool,
) -> Arrays:
    """`log_prob`, `rank` and perhaps `kl`, as `[condition, item, stage]`."""
    require_lens(runner, plans)

    def decode(this_pass: Pass, chosen: list[Stage]) -> dict[str, Tensor]:
        scores = score(this_pass.batch, _decoder(this_pass, chosen, lens), len(chosen))
        if kl:
            scores["kl"] = _divergences(this_pass, chosen, lens)
        return scores

    @lru_cache(maxsize=1)
    def decode_clean(clean: Pass) -> dict[str, Tensor]:
        return decode(clean, stages)

    def read(this_pass: Pass) -> dict[str, Tensor]:
        clean = decode_clean(this_pass.clean)
        n_same = sum(stage.layer < this_pass.start for stage in stages)
        if this_pass is this_pass.clean or n_same == len(stages):
            return clean
        changed = decode(this_pass, stages[n_same:])
        return {name: torch.cat([clean[name][:, :n_same], changed[name]], 1) for name in clean}

    return runner.measure(items, plans, read, stages)


def _divergences(
    this_pass: Pass, stages: list[Stage], lens: TunedLens | None
) -> Float[Tensor, "item stage"]:
    by_row = torch.zeros(len(stages) * len(this_pass.final))
    if this_pass is not this_pass.clean:
        clean, edited = (_decoder(each, stages, lens) for each in (this_pass.clean, this_pass))
        for rows in chunks(len(by_row)):
            by_row[rows] = divergence(
                clean(rows).log_softmax(-1), edited(rows).log_softmax(-1)
            ).cpu()
    return per_item(this_pass.batch, this_pass.per_read(by_row.view(len(stages), -1).T), "sum")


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
        logits_of, tokens, probs = _decoder(this_pass, stages, lens), [], []
        for rows in chunks(len(stages) * len(this_pass.final)):
            logits = logits_of(rows)
            tokens.append(logits.argmax(-1))
            probs.append(logits.softmax(-1).amax(-1))
        joined = {"token": torch.cat(tokens), "prob": torch.cat(probs)}
        return {name: values.view(len(stages), -1).T[None] for name, values in joined.items()}

    return runner.measure(items, plans, read, stages)
