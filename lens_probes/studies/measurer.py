"""One metric of one set of prompts, under any conditions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Task
from lens_probes.data.items import Item
from lens_probes.data.tokens import labelled
from lens_probes.engine.runner import Condition, Runner
from lens_probes.interventions.layers import ablate_layers
from lens_probes.interventions.replacements import Patch
from lens_probes.jobs.pieces import compute
from lens_probes.readouts import metrics
from lens_probes.readouts.candidates import Candidates, Scoring, candidates
from lens_probes.readouts.doubts import first_token_doubts, joining_doubts
from lens_probes.readouts.fed import note_fed
from lens_probes.readouts.likelihood import likelihoods, scorable
from lens_probes.readouts.metrics import OF_ANSWERS, OF_OUTPUTS, Metric
from lens_probes.readouts.record import long_form, metric_name, name_of
from lens_probes.studies import angles

Values = Float[np.ndarray, "condition example"]


class Measurer:
    """Gives rows `group, task, example, value, clean`, where `group` numbers the conditions.

    The angle belongs to the whole set, so it has one row for each condition.

    Attributes:
        base: What is in force in the clean run: nothing, or for instance a pruning.
        by_example: What the model is fed. For a metric of answers, each example has an item for its
            gold answer, and then for each other answer and rival that the metric needs.
    """

    def __init__(
        self,
        runner: Runner,
        tasks: Sequence[Task],
        metric: Metric,
        *,
        rank: int = 1,
        scoring: Scoring = "first_token",
    ) -> None:
        _check_metric(metric, scoring)
        at_least(1, rank=rank)
        self.runner, self.tasks, self.metric = runner, tasks, metric
        self.rank, self.name, self.scoring = rank, metric_name(metric), scoring
        self.base: Condition = ()
        self._index = pd.DataFrame(
            [(task.name, number) for task in tasks for number in task._numbers],
            columns=["task", "example"],
        )
        self._candidates: list[Candidates] = []
        if metric in OF_ANSWERS:
            scorable(tasks)
            self._candidates = [
                candidates(runner.encoder, example, label, whole=scoring == "whole_answer")
                for example, label in labelled(tasks)
            ]
            self.by_example = list(map(self._scored_items, self._candidates))
        else:
            self.by_example = [[prompt] for prompt in runner.encoder.prompts(tasks)]
        note_fed(runner, self.items)
        # Which of each example's items is its rival. The clean model settles any choice.
        self._rivals: list[int] | None = None
        if metric != "logit_diff" or all(len(items) == 2 for items in self.by_example):
            self._rivals = [1] * len(self.by_example)
        n_distinct = len({item.ids for item in self.items})
        if metric == "angle" and rank >= min(n_distinct, runner.net.cfg.d_model):
            raise ValueError(
                f"The angle needs more distinct prompts, and a wider model, than rank={rank}."
            )

    @property
    def items(self) -> list[Item]:
        return _joined(self.by_example)

    @property
    def settings(self) -> dict[str, Any]:
        """For a result's record."""
        return {"metric": self.name, "scoring": self.scoring, "rank": self.rank}

    def doubts(self) -> list[str]:
        """Warnings about how the answers are scored. There are none if the metric scores none."""
        if self.metric not in OF_ANSWERS:
            return []
        doubts = joining_doubts(self.runner, self.tasks)
        if self.scoring == "first_token":
            doubts += first_token_doubts(self.runner.encoder, self.tasks, self._candidates)
        return doubts

    def on_top_of(self, base: Condition) -> Self:
        """The same with an intervention in force throughout. The rivals stay the intact model's."""
        self._settle_rivals()
        other = copy(self)
        other.base = base
        return other

    def on_examples(self, indices: list[int]) -> Self:
        """The same for some of the examples, counted through all tasks."""
        rivals, other = self._settle_rivals(), copy(self)
        other._index = self._index.iloc[indices]
        other.by_example = [self.by_example[index] for index in indices]
        other._candidates = self._candidates and [self._candidates[index] for index in indices]
        other._rivals = [rivals[index] for index in indices]
        return other

    def under(self, conditions: Sequence[Condition]) -> pd.DataFrame:
        run = partial(compute, self.runner, conditions=[self.base, *conditions])
        if self.metric == "angle":
            left = run(angles.subspaces, self.items, together=True, rank=self.rank)["left"]
            return self._angle_rows(left[0], left[1:])
        if self.metric not in OF_ANSWERS:
            return self._rows(run(metrics.output_values, self.items, metric=self.metric)["value"])
        if contrasts := self._contrasts():
            of = "logits" if self.metric == "logit_diff" else "probs"
            values = run(metrics.contrast_values, _joined(contrasts), of=of)["value"]
            return self._rows(self._sum_by_example(values, contrasts))
        return self._rows(self.from_log_probs(run(likelihoods, self.items)["log_prob"]))

    def with_corrupted(self, rows: pd.DataFrame, conditions: Iterable[Condition]) -> pd.DataFrame:
        """If the conditions patch, add the column `corrupted`: the metric on the corrupted prompt."""
        replacements = (getattr(each, "replacement", None) for c in conditions for each in c)
        if Patch() not in replacements or self.metric == "angle":
            return rows
        # With the last block's output patched, the model's output is that of the corrupted run.
        everything = ablate_layers(self.runner.net.n_layers - 1, site="resid", to="corrupted")
        corrupted = self.under([(everything,)])[["task", "example", "value"]]
        return rows.merge(corrupted.rename(columns={"value": "corrupted"}), how="left")

    def from_log_probs(self, log_prob: Float[np.ndarray, "condition item"]) -> Values:
        """The metric, from the log-probability of each of `items`."""
        golds = _starts(self.by_example)
        if self.metric == "prob":
            return np.exp(log_prob[:, golds].clip(max=0))
        if self.metric == "loss":
            return -log_prob[:, golds].clip(max=0)
        if self.metric == "prob_diff":
            signs = [
                1 if index < len(answers) else -1
                for (answers, _), items in zip(self._candidates, self.by_example, strict=True)
                for index in range(len(items))
            ]
            return self._sum_by_example(signs * np.exp(log_prob.clip(max=0)), self.by_example)
        if self._rivals is None:
            clean = np.split(log_prob[0], golds[1:])
            self._rivals = [1 + int(of_example[1:].argmax()) for of_example in clean]
        return log_prob[:, golds] - log_prob[:, golds + self._rivals]

    def _scored_items(self, of_example: Candidates) -> list[Item]:
        answers, rivals = of_example
        if self.metric in ("prob", "loss"):
            return answers[:1]
        if not rivals:
            raise ValueError(
                f"{self.metric} needs a wrong choice that starts with another token than the "
                f"answer, and {answers[0].label} has none. Give it choices, or use 'prob'. Where "
                "the choices differ only later, a sweep or a search takes scoring='whole_answer'."
            )
        if self.metric == "logit_diff":
            return [answers[0], *rivals]
        return [*answers, *dict.fromkeys(rivals)]

    def _settle_rivals(self) -> list[int]:
        if self._rivals is None:
            self.from_log_probs(compute(self.runner, likelihoods, self.items, [()])["log_prob"])
        return self._rivals or []

    def _contrasts(self) -> list[list[Item]]:
        """Each example's answers and rivals joined into few items, which saves work; or nothing.

        Answers of several tokens cannot be joined. Nor can a logit difference's two if they are fed
        different tokens, as after a bare space token.
        """
        is_difference = self.metric in ("logit_diff", "prob_diff")
        if not is_difference or any(len(item.reads) > 1 for item in self.items):
            return []
        if self.metric == "prob_diff":
            return [metrics.contrasts(*of_example) for of_example in self._candidates]
        joined = [
            metrics.contrasts([items[0]], [items[rival]])
            for items, rival in zip(self.by_example, self._settle_rivals(), strict=True)
        ]
        return joined if all(len(items) == 1 for items in joined) else []

    @staticmethod
    def _sum_by_example(values: np.ndarray, by_example: list[list[Item]]) -> Values:
        return np.add.reduceat(values, _starts(by_example), axis=1)

    def _rows(self, values: Values) -> pd.DataFrame:
        axes: Any = [{"group": range(len(values) - 1)}, self._index]
        return long_form(axes, value=values[1:].astype(float), clean=values[0].astype(float))

    def _angle_rows(self, clean: np.ndarray, edited: np.ndarray) -> pd.DataFrame:
        bounds = np.array([angles.interval(clean, left) for left in edited])
        task = "+".join(task.name for task in self.tasks)
        rows = pd.DataFrame({"group": range(len(edited)), "task": task, "example": -1})
        return rows.assign(
            value=angles.angle(clean, edited),
            clean=0.0,
            low=bounds[:, 0],
            high=bounds[:, 1],
            n_prompts=len(clean),
        )


def name_groups(rows: pd.DataFrame, names: pd.DataFrame) -> pd.DataFrame:
    """Replace the column `group`, an index into `names`, with the columns of `names`."""
    names_by_row = names.iloc[rows["group"]].set_axis(rows.index)
    return pd.concat([names_by_row, rows.drop(columns="group")], axis=1)


def _joined(by_example: list[list[Item]]) -> list[Item]:
    return [item for items in by_example for item in items]


def _starts(by_example: list[list[Item]]) -> np.ndarray:
    """The index of each example's first item."""
    return np.cumsum([0, *map(len, by_example[:-1])])


def _check_metric(metric: Metric, scoring: Scoring) -> None:
    if not callable(metric):
        one_of("metric", metric, (*OF_OUTPUTS, "angle", *OF_ANSWERS))
    one_of("scoring", scoring, ("first_token", "whole_answer"))
    if scoring == "whole_answer" and metric not in OF_ANSWERS:
        raise ValueError(
            f"scoring='whole_answer' needs one of the metrics {', '.join(OF_ANSWERS)}. "
            f"{name_of(metric)} is read at the last prompt token, and scores no answer."
        )
