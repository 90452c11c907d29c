"""One metric of one set of prompts, measured or estimated under many ablations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Example, Task
from lens_probes.data.tokens import Item, labelled
from lens_probes.engine.passes import Pass
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Condition, Runner
from lens_probes.engine.scoring import divergence
from lens_probes.head import Head
from lens_probes.interventions.conditions import InterventionLike, as_condition
from lens_probes.jobs.pieces import compute
from lens_probes.readouts.candidates import Candidates, Scoring, candidates
from lens_probes.readouts.doubts import first_token_doubts, joining_doubts
from lens_probes.readouts.fed import note_fed
from lens_probes.readouts.likelihood import likelihoods, scorable
from lens_probes.readouts.record import example_index, long_form, metric_name, name_of
from lens_probes.studies.heads import angles
from lens_probes.studies.heads.screen import slopes

CustomMetric = Callable[
    [Float[Tensor, "batch vocab"], Float[Tensor, "batch vocab"], list[Example]],
    Float[Tensor, "batch"],
]
Metric = Literal["kl", "angle", "logit_diff", "prob", "loss"] | CustomMetric
Ablation = Callable[[list[Head]], InterventionLike]
_SCORED = ("logit_diff", "prob", "loss")


class Effects:
    """The effect of ablating groups of heads, as rows `group, task, example, value, clean`.

    The angle belongs to the whole set, so it has one row for each group.

    Attributes:
        base: What is in force in all runs, the clean one too: nothing, or for instance a pruning.
        items: What the model is fed. For a metric that scores answers, each example has an item
            for its gold answer and, for `logit_diff`, one for each rival.
    """

    def __init__(
        self,
        runner: Runner,
        tasks: Sequence[Task],
        metric: Metric,
        ablate: Ablation,
        *,
        rank: int = 1,
        scoring: Scoring = "first_token",
    ) -> None:
        if not callable(ablate):
            raise TypeError(
                "ablate must be a function from heads to an intervention, such as "
                "partial(mean_heads, reference=...)."
            )
        if not callable(metric):
            one_of("metric", metric, ("kl", "angle", *_SCORED))
        _check_scoring(scoring, metric)
        at_least(1, rank=rank)
        if not runner.net.heads:
            raise ValueError(f"{runner.net.name} has no attention heads.")
        self.runner, self.tasks, self.metric, self.ablate = runner, tasks, metric, ablate
        self.rank, self.name = rank, metric_name(metric)
        self.base: Condition = ()
        self._index = example_index(tasks)
        self._whole = scoring == "whole_answer"
        self._candidates: list[Candidates] = []
        if metric in _SCORED:
            scorable(tasks)
            self._candidates = [
                candidates(runner.encoder, example, label, whole=self._whole)
                for example, label in labelled(tasks)
            ]
            self._by_example = list(map(self._scored_items, self._candidates))
        else:
            self._by_example = [[prompt] for prompt in runner.encoder.prompts(tasks)]
        note_fed(runner, self.items)
        # Which of each example's items is its rival. The first measurement settles any choice.
        self._rivals: list[int] | None = None
        if all(len(items) <= 2 for items in self._by_example):
            self._rivals = [1] * len(self._by_example)
        n_distinct = len({item.ids for item in self.items})
        if metric == "angle" and rank >= min(n_distinct, runner.net.cfg.d_model):
            raise ValueError(
                f"The angle needs more distinct prompts, and a wider model, than rank={rank}."
            )

    @property
    def items(self) -> list[Item]:
        return [item for items in self._by_example for item in items]

    def doubts(self) -> list[str]:
        """Warnings about how the answers are scored. There are none if the metric scores none."""
        if self.metric not in _SCORED:
            return []
        doubts = joining_doubts(self.runner, self.tasks)
        if not self._whole:
            doubts += first_token_doubts(self.runner.encoder, self.tasks, self._candidates)
        return doubts

    def on_top_of(self, base: Condition) -> Effects:
        """The same with an intervention in force throughout. The rivals stay the intact model's."""
        self._settle_rivals()
        other = copy(self)
        other.base = base
        return other

    def on_examples(self, indices: list[int]) -> Effects:
        """The same for some of the examples, counted through all tasks."""
        self._settle_rivals()
        other = copy(self)
        other._index = self._index.iloc[indices]
        other._by_example = [self._by_example[index] for index in indices]
        other._rivals = self._rivals and [self._rivals[index] for index in indices]
        return other

    def condition(self, heads: Sequence[Head]) -> Condition:
        return self.base + (as_condition(self.ablate(list(heads))) if heads else ())

    def measure(self, groups: Sequence[Sequence[Head]]) -> pd.DataFrame:
        """Exactly. The rows' `group` indexes the groups of heads."""
        conditions = [self.condition(heads) for heads in [(), *groups]]
        run = partial(compute, self.runner, items=self.items, conditions=conditions)
        if self.metric == "angle":
            left = run(angles.subspaces, together=True, rank=self.rank)["left"]
            return self._angle_rows(left[0], left[1:])
        if self.metric in _SCORED:
            return self._rows(self.from_log_probs(run(likelihoods)["log_prob"]))
        custom = self.metric if callable(self.metric) else None
        return self._rows(run(_compare_outputs, custom=custom)["value"])

    def estimate(self, ablated: Sequence[Head] = ()) -> pd.DataFrame:
        """To first order, for the `ablated` heads plus each head of the model in turn."""
        if callable(self.metric):
            raise ValueError(
                "screen works for the built-in metrics only. Leave it out for your own."
            )
        if self.metric == "angle":
            return self._estimate_angles(ablated)
        if self.metric == "kl":
            level, change = self._slopes(self.items, ablated, objective="kl")
            second_order = change[..., 0] ** 2 / 2
            values = (level + second_order + change[..., 1:].sum(-1)).clip(min=0)
            return self._rows(np.vstack([np.zeros_like(level), values]))
        contrasts = self._contrasts() if self.metric == "logit_diff" else []
        objective = "contrast" if contrasts else "log_prob"
        level, change = self._slopes(contrasts or self.items, ablated, objective=objective)
        values = np.vstack([level, level + change[..., 0]])
        return self._rows(values if contrasts else self.from_log_probs(values))

    def from_log_probs(self, log_prob: Float[np.ndarray, "condition item"]) -> np.ndarray:
        """The metric, as `[condition, example]`."""
        ends = np.cumsum([len(items) for items in self._by_example])
        golds = np.append(0, ends[:-1])
        if self.metric == "prob":
            return np.exp(log_prob[:, golds].clip(max=0))
        if self.metric == "loss":
            return -log_prob[:, golds].clip(max=0)
        if self._rivals is None:
            clean = np.split(log_prob[0], ends[:-1])
            self._rivals = [1 + int(of_example[1:].argmax()) for of_example in clean]
        return log_prob[:, golds] - log_prob[:, golds + self._rivals]

    def _scored_items(self, of_example: Candidates) -> list[Item]:
        gold, rivals = of_example.answers[0], of_example.rivals
        if self.metric != "logit_diff":
            return [gold]
        if not rivals:
            raise ValueError(
                "logit_diff needs a wrong choice that starts with another token than the answer, "
                f"and {gold.label} has none. Give it choices, or use 'prob'. Where the choices "
                "differ only later, a sweep or a search takes scoring='whole_answer'."
            )
        return [gold, *rivals]

    def _settle_rivals(self) -> list[int]:
        if self._rivals is None:
            self.measure([])
        return self._rivals or []

    def _slopes(
        self, items: list[Item], ablated: Sequence[Head], **settings: Any
    ) -> tuple[np.ndarray, Float[np.ndarray, "head item objective"]]:
        """The objectives' level with `ablated` gone, and their change from each further head."""
        remaining = [head for head in self.runner.net.heads if head not in ablated]
        conditions = [self.condition(ablated)] + [
            self.condition([*ablated, *(head for head in remaining if head.layer == layer)])
            for layer in self.runner.net.attention_layers
        ]
        arrays = compute(
            self.runner, slopes, items, conditions, from_clean=bool(ablated), **settings
        )
        if not arrays["change"].any():
            raise ValueError(
                "The screen sees no change in any head's output (z) under this ablation. Leave "
                "out screen=."
            )
        change = rearrange(arrays["change"][1:], "layer item head k -> (layer head) item k")
        return arrays["level"][0].astype(float), change.astype(float)

    def _estimate_angles(self, ablated: Sequence[Head]) -> pd.DataFrame:
        conditions = [self.base, self.condition(ablated)]
        clean, start = compute(self.runner, angles.hidden, self.items, conditions)["hidden"]
        directions = angles.leading(start, self.rank).right
        level, change = self._slopes(
            self.items, ablated, objective="projection", directions=directions
        )
        return self._angle_rows(angles.leading(clean, self.rank).left, level + change)

    def _contrasts(self) -> list[Item]:
        """An item per example that holds its answer and its rival, which halves the gradient pass.

        There are none if any two are fed different tokens, as after a bare space token, or are
        scored at several.
        """
        rivals = self._settle_rivals()
        pairs = [(items[0], items[rivals[index]]) for index, items in enumerate(self._by_example)]
        if any(gold.ids != rival.ids or len(gold.reads) > 1 for gold, rival in pairs):
            return []
        return [
            replace(gold, reads=gold.reads * 2, targets=gold.targets + rival.targets)
            for gold, rival in pairs
        ]

    def _rows(self, values: Float[np.ndarray, "condition example"]) -> pd.DataFrame:
        axes: Any = [{"group": range(len(values) - 1)}, self._index]
        return long_form(axes, value=values[1:].astype(float), clean=values[0].astype(float))

    def _angle_rows(self, clean: np.ndarray, edited: np.ndarray) -> pd.DataFrame:
        bounds = np.array([angles.interval(clean, left) for left in edited])
        rows = pd.DataFrame(
            {
                "group": range(len(edited)),
                "task": "+".join(task.name for task in self.tasks),
                "example": -1,
            }
        )
        return rows.assign(
            value=angles.angle(clean, edited),
            clean=0.0,
            low=bounds[:, 0],
            high=bounds[:, 1],
            n_prompts=len(clean),
        )


def _check_scoring(scoring: Scoring, metric: Metric) -> None:
    one_of("scoring", scoring, ("first_token", "whole_answer"))
    if scoring == "whole_answer" and metric not in _SCORED:
        raise ValueError(
            f"scoring='whole_answer' needs one of the metrics {', '.join(_SCORED)}. "
            f"{name_of(metric)} is read at the last prompt token, and scores no answer."
        )


def _compare_outputs(
    runner: Runner, items: Sequence[Item], plans: Sequence[Plan], *, custom: CustomMetric | None
) -> Arrays:
    """The KL from the clean run, or the user's own metric of both outputs."""

    def read(this_pass: Pass) -> dict[str, Tensor]:
        clean, edited = this_pass.clean.log_probs, this_pass.log_probs
        if custom is None:
            return {"value": this_pass.per_read(divergence(clean, edited))}
        examples: Any = [item.example for item in this_pass.batch.items]
        values = custom(this_pass.per_read(clean), this_pass.per_read(edited), examples)
        values = torch.as_tensor(values).cpu().double()
        if values.shape != (len(examples),):
            raise ValueError(
                f"A metric returns one value per example: shape [{len(examples)}], not "
                f"{list(values.shape)}."
            )
        if not values.isfinite().all():
            raise FloatingPointError(f"The metric {name_of(custom)} returned NaN or infinity.")
        return {"value": values}

    return runner.measure(items, plans, read)
