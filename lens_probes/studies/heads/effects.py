"""A metric, measured or estimated under the ablation of many groups of heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float

from lens_probes.data.example import Task
from lens_probes.data.items import Item
from lens_probes.engine.runner import Condition, Runner
from lens_probes.head import Head
from lens_probes.interventions.conditions import InterventionLike, as_condition
from lens_probes.interventions.positions import Positions
from lens_probes.jobs.pieces import compute
from lens_probes.readouts.candidates import Scoring
from lens_probes.readouts.metrics import OF_ANSWERS, Metric
from lens_probes.studies import angles
from lens_probes.studies.heads.screen import slopes
from lens_probes.studies.measurer import Measurer

Ablation = Callable[[list[Head]], InterventionLike]


class BlindScreen(ValueError):
    """Every head's estimate is zero, so the screen cannot rank them."""


class Effects(Measurer):
    """A `Measurer` whose conditions are groups of heads, all ablated in one way."""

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
        if not runner.net.heads:
            raise ValueError(f"{runner.net.name} has no attention heads.")
        super().__init__(runner, tasks, metric, rank=rank, scoring=scoring)
        self.ablate: Callable[..., InterventionLike] = ablate

    def at(self, positions: Positions) -> Effects:
        """The same with the ablation at these positions."""
        self._settle_rivals()
        other = copy(self)
        other.ablate = partial(self.ablate, positions=positions)
        return other

    def condition(self, heads: Sequence[Head]) -> Condition:
        return self.base + (as_condition(self.ablate(list(heads))) if heads else ())

    def measure(self, groups: Sequence[Sequence[Head]]) -> pd.DataFrame:
        """Exactly. The rows' `group` indexes the groups of heads."""
        return self.under([self.condition(heads) for heads in groups])

    def estimate(self, ablated: Sequence[Head] = ()) -> pd.DataFrame:
        """To first order, for the `ablated` heads plus each head of the model in turn."""
        if self.metric == "angle":
            return self._estimate_angles(ablated)
        if self.metric == "kl":
            level, change = self._slopes(self.items, ablated, objective="kl")
            second_order = change[..., 0] ** 2 / 2
            values = (level + second_order + change[..., 1:].sum(-1)).clip(min=0)
            return self._rows(np.vstack([np.zeros_like(level), values]))
        if self.metric not in OF_ANSWERS:
            return self._rows(self._linear(self.items, ablated, "output", metric=self.metric))
        if contrasts := self._contrasts():
            objective = "logit_contrast" if self.metric == "logit_diff" else "prob_contrast"
            values = self._linear(
                [item for items in contrasts for item in items], ablated, objective
            )
            return self._rows(self._sum_by_example(values, contrasts))
        return self._rows(self.from_log_probs(self._linear(self.items, ablated, "log_prob")))

    def _linear(
        self, items: list[Item], ablated: Sequence[Head], objective: str, **settings: Any
    ) -> Float[np.ndarray, "1+head item"]:
        """An objective's level, and then its estimate without each head."""
        level, change = self._slopes(items, ablated, objective=objective, **settings)
        return np.vstack([level, level + change[..., 0]])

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
            cause = "The screen sees no change in any head's output (z) under this ablation"
            if callable(self.metric):
                cause += f", or {self.name} has no slope at the clean run, as a distance has none"
            raise BlindScreen(f"{cause}. Leave out screen=.")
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
