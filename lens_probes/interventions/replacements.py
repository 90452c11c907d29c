"""What an ablated head's values become. Each way is a small callable with the same arguments."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from lens_probes.data.example import Task
from lens_probes.engine.plan import Frame, Marker
from lens_probes.engine.runner import Runner
from lens_probes.interventions.reference import Donors, PooledMean, PositionMeans

AllHeads = Float[Tensor, "batch pos head d_head"]
ChosenHeads = Float[Tensor, "#batch #pos #chosen d_head"]


class NewValues(Hashable, Protocol):
    """Gives the new values of some heads of one layer."""

    @property
    def markers(self) -> tuple[Marker, ...]:
        """Empty, unless the values depend on the example or the position."""

    def __call__(self, values: AllHeads, layer: int, heads: list[int], frame: Frame) -> ChosenHeads:
        """The result may have size 1 on any axis but the last."""


class Replacement(Protocol):
    """A way to ablate, before it has met a model."""

    @property
    def needs_examples(self) -> bool: ...

    def prepare(self, runner: Runner, site: str) -> NewValues:
        """Run any reference prompts."""

    def describe(self, heads: list[str]) -> str:
        """The start of the call that makes it, for a result's record."""


@dataclass(frozen=True)
class Scale:
    factor: float
    needs_examples = False
    markers = ()

    def __call__(self, values: AllHeads, layer: int, heads: list[int], frame: Frame) -> ChosenHeads:
        return values[:, :, heads] * self.factor

    def prepare(self, runner: Runner, site: str) -> NewValues:
        return self

    def describe(self, heads: list[str]) -> str:
        return f"scale_heads({heads}, {self.factor}"


@dataclass(frozen=True)
class LayerMean:
    needs_examples = False
    markers = ()

    def __call__(self, values: AllHeads, layer: int, heads: list[int], frame: Frame) -> ChosenHeads:
        return values.float().mean(2, keepdim=True).to(values.dtype)

    def prepare(self, runner: Runner, site: str) -> NewValues:
        return self

    def describe(self, heads: list[str]) -> str:
        return f"layer_mean_heads({heads}"


@dataclass(frozen=True)
class Mean:
    reference: Task
    per_position: bool

    @property
    def needs_examples(self) -> bool:
        return self.per_position

    def prepare(self, runner: Runner, site: str) -> NewValues:
        table = PositionMeans if self.per_position else PooledMean
        return table.of(runner, self.reference, site)

    def describe(self, heads: list[str]) -> str:
        option = "per_position=True, " if self.per_position else ""
        return f"mean_heads({heads}, {option}{_describe(self.reference)}"


@dataclass(frozen=True)
class Resample:
    reference: Task
    seed: int
    needs_examples = True

    def prepare(self, runner: Runner, site: str) -> NewValues:
        return Donors.of(runner, self.reference, site, self.seed)

    def describe(self, heads: list[str]) -> str:
        return f"resample_heads({heads}, seed={self.seed}, {_describe(self.reference)}"


def _describe(reference: Task) -> str:
    return f"reference=<{reference.name} {reference.fingerprint}>"
