"""Answered questions, ready for probing: tokens, labels and the baselines' scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor

from lens_probes.data.example import Example, Task, derived
from lens_probes.data.tokens import Item
from lens_probes.engine.passes import Pass, stages_at
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Condition, Runner
from lens_probes.interventions.positions import Where
from lens_probes.jobs.pieces import compute
from lens_probes.readouts.generation import Judge, line_end, replies
from lens_probes.readouts.likelihood import likelihoods
from lens_probes.readouts.probes.classifiers import Features, Labels

SITES = {"resid": "post", "attn": "attn", "mlp": "mlp"}
_P_TRUE = "Question: {}\nProposed answer: {}\nIs the proposed answer (A) True or (B) False?"


@dataclass(frozen=True)
class Samples:
    """The examples of one task that can be probed.

    Attributes:
        items: Prompt and answer, read at the answer's last token.
        table: `task, example, label`, and for generated answers `answer, abstained, cut_off,
            log_prob_*`.
        dropped: `task, example, reason` for the others.
    """

    task: Task
    items: list[Item]
    table: pd.DataFrame
    dropped: pd.DataFrame

    @property
    def labels(self) -> Labels:
        return self.table["label"].to_numpy(bool)


def answered(
    runner: Runner, task: Task, posed: Task, *, correct: Judge, max_new_tokens: int
) -> Samples:
    """Let the model answer. Label 1 is a wrong answer, and an empty one is dropped."""
    prompts, rows = replies(
        runner,
        posed,
        {"clean": ()},
        correct=correct,
        stop=line_end(posed),
        max_new_tokens=max_new_tokens,
    )
    if rows["correct"].isna().any():
        raise ValueError(
            f"Some examples of {task.name} have no answers to judge by. Give answers, or correct=."
        )
    kept = rows[rows["answer"] != ""]
    if kept.empty:
        raise ValueError(f"Every answer to {task.name} is empty. Try another template.")
    items = [
        prompts[row.example].extended(row.token_ids[: row.span.stop]) for row in kept.itertuples()
    ]
    scores = [row.log_probs[row.span.start : row.span.stop] for row in kept.itertuples()]
    table = kept[["task", "example", "answer", "abstained"]].assign(
        label=~kept["correct"].astype(bool),
        cut_off=[span.stop == max_new_tokens > 1 for span in kept["span"]],
        **{f"log_prob_{f.__name__}": list(map(f, scores)) for f in (np.mean, np.min, np.max)},
    )
    dropped = rows.loc[rows["answer"] == "", ["task", "example"]].assign(reason="empty answer")
    return Samples(
        derived(task, indices=kept["example"]), items, table.reset_index(drop=True), dropped
    )


def label_doubts(labels: Labels, cut_off: pd.Series | None) -> list[str]:
    doubts = []
    if (rarer := min(labels.sum(), (~labels).sum())) < 20:
        doubts.append(
            f"The rarer class has {rarer} of the {len(labels)} samples, too few to trust an AUROC "
            "or its interval."
        )
    if cut_off is not None and cut_off.mean() > 0.1:
        doubts.append(
            f"{cut_off.mean():.0%} of the answers were still going at max_new_tokens, and may "
            "count as wrong for that alone. Raise it, or use a template that gets short answers."
        )
    return doubts


def given(runner: Runner, task: Task, posed: Task, labels: Sequence[bool] | None) -> Samples:
    """Feed each prompt and its gold answer, if it has one."""
    items = runner.encoder.prompts([posed])
    for index, (item, example) in enumerate(zip(items, posed, strict=True)):
        if example.answers:
            (scored,) = runner.encoder.answers(example, example.answers[:1], item.label)
            items[index] = scored.extended(scored.targets[-1:])
    table = pd.DataFrame(
        {"task": task.name, "example": range(len(task))}
        | ({} if labels is None else {"label": labels})
    )
    return Samples(task, items, table, pd.DataFrame(columns=["task", "example", "reason"]))


def p_true(runner: Runner, samples: Samples) -> np.ndarray:
    """The model's own P(True): a softmax over the tokens A and B alone, when asked about its answer."""
    items = []
    for example, answer, item in zip(
        samples.task, samples.table["answer"], samples.items, strict=True
    ):
        question = _P_TRUE.format(example.text, answer)
        prompt = Example(question + "\nThe proposed answer is (")
        if runner.encoder.is_chat_model:
            prompt = Example(
                [
                    {"role": "user", "content": question},
                    {"role": "assistant", "content": "The proposed answer is ("},
                ]
            )
        options = runner.encoder.answers(prompt, "AB", item.label)
        items += [option.truncated(runner.net.n_ctx) for option in options]
    log_prob = compute(runner, likelihoods, items, [()])["log_prob"][0]
    return expit(log_prob[::2] - log_prob[1::2])


def features(
    runner: Runner,
    items: Sequence[Item],
    site: str,
    position: str | int = "answer",
    condition: Condition = (),
) -> Features:
    """Every layer's activation at the last token of a position. With no answer, that is the prompt's."""
    if position != "answer":
        where = Where.of(position)
        items = [replace(item, reads=(where.among_fed(item)[-1],)) for item in items]
    return compute(runner, _activations, items, [condition], site=SITES[site])["features"][0]


def _activations(
    runner: Runner, items: Sequence[Item], plans: Sequence[Plan], *, site: str
) -> Arrays:
    stages = stages_at(site, range(runner.net.n_layers))

    def read(this_pass: Pass) -> dict[str, Tensor]:
        layers = [this_pass.states[stage].float().cpu() for stage in stages]
        return {"features": this_pass.per_read(torch.stack(layers, 1))}

    return runner.measure(items, plans, read, stages)
