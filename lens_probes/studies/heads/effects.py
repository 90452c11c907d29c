"""One metric of one set of prompts, measured or estimated under many ablations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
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
from lens_probes.readouts.lens import candidates
from lens_probes.readouts.likelihood import likelihoods, scorable
from lens_probes.readouts.record import example_index, long_form, name_of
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
    """Values come as `[condition, example]`; the angle, which is the whole set's, has one column.

    Args:
        reference: What "clean" means: the intact model, or for instance a pruned one.
    """

    def __init__(
        self,
        runner: Runner,
        tasks: Sequence[Task],
        metric: Metric,
        ablate: Ablation,
        *,
        rank: int = 1,
        reference: Condition = (),
    ) -> None:
        if not callable(ablate):
            raise TypeError(
                "ablate must be a function from heads to an intervention, such as "
                "partial(mean_heads, reference=...)."
            )
        if not callable(metric):
            one_of("metric", metric, ("kl", "angle", *_SCORED))
        at_least(1, rank=rank)
        self.runner, self.tasks, self.metric, self.ablate = runner, tasks, metric, ablate
        self.rank, self.reference = rank, reference
        self.name = (
            metric if isinstance(metric, str) else name_of(metric).replace("<lambda>", "custom")
        )
        self._rivals: list[int] | None = None
        # Each example's items: the gold answer, then the other choices.
        self._options: list[range] = []
        if metric not in _SCORED:
            self.items = runner.encoder.prompts(tasks)
            if metric == "angle" and rank >= min(
                len({item.ids for item in self.items}), runner.net.cfg.d_model
            ):
                raise ValueError(
                    f"The angle needs more distinct prompts, and a wider model, than rank={rank}."
                )
            return
        scorable(tasks)
        self.items = []
        for example, label in labelled(tasks):
            answers, rivals = candidates(runner.encoder, example, label)
            if metric == "logit_diff" and not rivals:
                raise ValueError(
                    "logit_diff needs a wrong choice that starts with another token than the "
                    f"answer, and {label} has none. Give it choices, or use 'prob'."
                )
            own = [answers[0], *rivals * (metric == "logit_diff")]
            self._options.append(range(len(self.items), len(self.items) + len(own)))
            self.items += own
        if all(len(own) == 2 for own in self._options):  # No choice of rival to make.
            self._rivals = [own[1] for own in self._options]

    def condition(self, heads: Sequence[Head]) -> Condition:
        return self.reference + (as_condition(self.ablate(list(heads))) if heads else ())

    def measure(self, groups: Sequence[Sequence[Head]]) -> pd.DataFrame:
        """Rows `group, task, example, value, clean`, where `group` indexes the groups of heads."""
        conditions = [self.condition(heads) for heads in [(), *groups]]
        if self.metric == "angle":
            left = compute(
                self.runner, angles.subspaces, self.items, conditions, together=True, rank=self.rank
            )["left"]
            return self._angle_rows(left[0], left[1:])
        if self.metric in _SCORED:
            values = self.from_log_probs(
                compute(self.runner, likelihoods, self.items, conditions)["log_prob"]
            )
        else:
            custom = self.metric if callable(self.metric) else None
            arrays = compute(self.runner, _compare_outputs, self.items, conditions, custom=custom)
            values = arrays["value"]
        return self._rows(values)

    def estimate(self, base: Sequence[Head] = ()) -> pd.DataFrame:
        """The same rows, to first order, for `base` plus each head of the model in turn."""
        if callable(self.metric):
            raise ValueError(
                "screen works for the built-in metrics only. Leave it out for your own."
            )
        runner, net = self.runner, self.runner.net
        layers = [
            [head for head in net.heads if head.layer == layer and head not in base]
            for layer in range(net.n_layers)
        ]
        conditions = [self.condition([*base, *more]) for more in [[], *layers]]
        settings: dict[str, Any] = {
            "objective": "log_prob" if self.metric in _SCORED else "kl",
            "from_clean": bool(base),
        }
        if self.metric == "angle":
            ends = [self.reference, conditions[0]]
            states = compute(runner, angles.hidden, self.items, ends)["hidden"]
            settings = {
                "objective": "projection",
                "directions": angles.leading(states[1], self.rank)[1],
            }
        contrasts = self._contrasts() if self.metric == "logit_diff" else []
        arrays = compute(runner, slopes, contrasts or self.items, conditions, **settings)
        if not arrays["change"].any():
            raise ValueError(
                "The screen sees no change in any head's output (z) under this ablation. Leave "
                "out screen=."
            )
        level = arrays["level"][0].astype(float)
        change = rearrange(
            arrays["change"][1:].astype(float), "layer item head k -> (layer head) item k"
        )
        if self.metric == "angle":
            return self._angle_rows(angles.leading(states[0], self.rank)[0], level + change)
        if self.metric == "kl":
            values = (level + change[..., 0] ** 2 / 2 + change[..., 1:].sum(-1)).clip(min=0)
            return self._rows(np.vstack([np.zeros_like(level), values]))
        values = np.vstack([level, level + change[..., 0]])
        return self._rows(values if contrasts else self.from_log_probs(values))

    def _contrasts(self) -> list[Item]:
        """An item per example that holds its answer and its rival, which halves the gradient pass.

        There are none if any two are read at different places, as after a bare space token.
        """
        if self._rivals is None:
            self.measure([])
        pairs = [
            (self.items[own[0]], self.items[rival])
            for own, rival in zip(self._options, self._rivals or (), strict=True)
        ]
        if any(gold.ids != rival.ids for gold, rival in pairs):
            return []
        return [
            replace(gold, reads=gold.reads * 2, targets=gold.targets + rival.targets)
            for gold, rival in pairs
        ]

    def from_log_probs(self, log_prob: Float[np.ndarray, "condition item"]) -> np.ndarray:
        gold = log_prob[:, [own[0] for own in self._options]]
        if self.metric != "logit_diff":
            return np.exp(gold.clip(max=0)) if self.metric == "prob" else -gold.clip(max=0)
        if self._rivals is None:  # The first measurement starts from the clean model.
            self._rivals = [max(own[1:], key=log_prob[0].__getitem__) for own in self._options]
        return gold - log_prob[:, self._rivals]

    def _rows(self, values: Float[np.ndarray, "condition example"]) -> pd.DataFrame:
        axes: Any = [{"group": range(len(values) - 1)}, example_index(self.tasks)]
        return long_form(axes, value=values[1:].astype(float), clean=values[0].astype(float))

    def _angle_rows(self, clean: np.ndarray, edited: np.ndarray) -> pd.DataFrame:
        bounds = np.array([angles.interval(clean, own) for own in edited])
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


def _compare_outputs(
    runner: Runner, items: Sequence[Item], plans: Sequence[Plan], *, custom: CustomMetric | None
) -> Arrays:
    clean: list[Tensor] = []

    def read(state: Pass) -> dict[str, Tensor]:
        log_probs = state.logits().log_softmax(-1)
        if state.condition == 0:
            clean[:] = [log_probs]
        if custom is None:
            return {"value": state.per_read(divergence(clean[0], log_probs))}
        examples: Any = [item.example for item in state.batch.items]
        values = torch.as_tensor(
            custom(state.per_read(clean[0]), state.per_read(log_probs), examples)
        ).double()
        if values.shape != (len(examples),):
            raise ValueError(
                f"A metric returns one value per example: shape [{len(examples)}], not "
                f"{list(values.shape)}."
            )
        if not values.isfinite().all():
            raise FloatingPointError(f"The metric {name_of(custom)} returned NaN or infinity.")
        return {"value": values}

    return runner.measure(items, plans, read)
