"""Activations of reference examples on the clean model, computed once for all heads."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.data.example import Task
from lens_probes.data.tokens import Item
from lens_probes.engine.passes import Pass
from lens_probes.engine.runner import Runner

Kind = Literal["mean", "position_mean", "resample"]


class Reference:
    """A table of replacement values, and the row of it that each token takes.

    Row 1 is the mean over all reference tokens. It also serves tokens after the prompt.
    """

    table: Float[Tensor, "layer row head d_head"]

    @classmethod
    def of(cls, runner: Runner, task: Task, site: str, kind: Kind, seed: int) -> Reference:
        key = ("reference", task.fingerprint, runner.bos, site, kind, seed)
        if key not in runner.memo:
            runner.memo[key] = cls(runner, task, site, kind, seed)
        return runner.memo[key]

    def __init__(self, runner: Runner, task: Task, site: str, kind: Kind, seed: int) -> None:
        self.kind, self.seed, self.name = kind, seed, task.name
        prompts = runner.encoder.prompts([task])
        self.items = sorted(
            (replace(i, reads=tuple(range(i.n_prompt))) for i in prompts), key=lambda i: i.ids
        )
        self._first_row: dict[Hashable, int] = {}
        size = 2
        for item in self.items:
            for group in self._groups(item):
                if group not in self._first_row:
                    self._first_row[group], size = size, size + item.n_prompt
        net = runner.net
        sums, counts = torch.zeros(net.n_layers, size, net.n_heads, net.d_head), torch.zeros(size)

        def read(state: Pass) -> list[Tensor]:
            return [
                state.per_read(state.states[site, layer]).float().cpu()
                for layer in range(net.n_layers)
            ]

        for indices, readings in runner.run(
            self.items, runner.plans([()], self.items), read, [site]
        ):
            by_item = torch.stack(readings[0]).split(
                [self.items[i].n_prompt for i in indices], dim=1
            )
            for index, values in zip(indices, by_item, strict=True):
                sums[:, 1] += values.sum(1)
                counts[1] += values.shape[1]
                for group in self._groups(self.items[index]):
                    rows = slice(self._first_row[group], self._first_row[group] + values.shape[1])
                    sums[:, rows] += values
                    counts[rows] += 1
        self.table = sums.div_(counts.clamp(min=1)[:, None, None])

    def _groups(self, item: Item) -> list[Hashable]:
        """The averages that an item belongs to, the most specific first."""
        if self.kind == "position_mean":
            return list(dict.fromkeys([(item.template, item.n_prompt), (None, item.n_prompt)]))
        return [item.prompt] if self.kind == "resample" else []

    def codes(self, item: Item) -> list[int]:
        size = item.n_prompt
        if self.kind == "mean":
            return [1] * (size + 1)
        if self.kind == "resample":
            donor = self._donor(item)
            first = self._first_row[donor.prompt]
            return [first + min(position, donor.n_prompt - 1) for position in range(size)] + [1]
        for group in self._groups(item):
            if group in self._first_row:
                return [*range(self._first_row[group], self._first_row[group] + size), 1]
        raise ValueError(
            f"per_position needs reference prompts of the same length, and {self.name} has none "
            f"of {size} tokens like {item.label}. Use per_position=False for unaligned prompts."
        )

    def _donor(self, item: Item) -> Item:
        """Another prompt, as alike in length and template as there is. Order does not matter."""
        others = [other for other in self.items if other.prompt != item.prompt]
        if not others:
            raise ValueError(
                f"Resampling {item.label} needs a reference with some other prompt in it."
            )
        distances = [(abs(o.n_prompt - item.n_prompt), o.template != item.template) for o in others]
        least = min(distances)
        nearest = [
            other for other, distance in zip(others, distances, strict=True) if distance == least
        ]
        return nearest[np.random.default_rng([self.seed, *item.prompt]).integers(len(nearest))]

    def check(self, items: Sequence[Item]) -> None:
        for item in items:
            self.codes(item)
        if self.kind == "resample" and (
            odd := sum(self._donor(i).n_prompt != i.n_prompt for i in items)
        ):
            warnings.warn(
                f"{odd} of {len(items)} prompts have no reference prompt of their length. They "
                "take values from the nearest in length, position by position from the start.",
                stacklevel=2,
            )
