"""What an intervention asks of the engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from jaxtyping import Int
from torch import Tensor

from lens_probes.data.tokens import Item
from lens_probes.models.attention import SIDE_DOORS
from lens_probes.models.network import Hook, Network
from lens_probes.models.weights import Slot

if TYPE_CHECKING:
    from lens_probes.engine.runner import Runner


class Marker(Hashable, Protocol):
    """Says how an edit treats each token. Tokens are shared only where all markers agree."""

    def codes(self, item: Item) -> list[int]:
        """A code for each prompt token and one more for all that follow; 0 means untouched."""


class Frame:
    """Which token of which item sits at each place of the batch that is running."""

    def __init__(self, items: Sequence[Item], positions: Int[Tensor, "batch key"]) -> None:
        self.items = items
        self.positions = positions  # -1 marks padding. The queries are the last columns.
        self._tables: dict[Marker, Tensor] = {}

    def codes(self, marker: Marker, width: int) -> Int[Tensor, "batch width"]:
        """The marker's codes in the last `width` columns."""
        if marker not in self._tables:
            rows = [[0, *marker.codes(item)] for item in self.items]
            longest = max(map(len, rows))
            self._tables[marker] = torch.tensor(
                [row + row[-1:] * (longest - len(row)) for row in rows]
            )
        table = self._tables[marker]
        return table.gather(1, (self.positions[:, -width:] + 1).clamp(max=table.shape[1] - 1))

    def advance(self, rows: Sequence[int]) -> None:
        """Keep these rows, and add a column for the next generated token."""
        self.items = [self.items[row] for row in rows]
        self._tables = {marker: table[list(rows)] for marker, table in self._tables.items()}
        kept = self.positions[list(rows)]
        self.positions = torch.cat([kept, kept.amax(1, keepdim=True) + 1], dim=1)


@dataclass(frozen=True)
class Edit:
    """A change to one activation inside attention. Equal keys mean equal changes."""

    layer: int
    site: str  # A key of SITES or of SIDE_DOORS.
    key: Hashable
    change: Callable[[Tensor, Frame], Tensor] = field(compare=False)
    markers: tuple[Marker, ...] = ()


@dataclass(frozen=True)
class Plan:
    """One condition: edits that the engine understands, other weights, and opaque hooks.

    `checks` run on all items before the model does, and raise if an edit cannot take effect.
    """

    edits: tuple[Edit, ...] = ()
    weights: Mapping[Slot, Tensor] = field(default_factory=dict)
    hooks: tuple[Hook, ...] = ()
    checks: tuple[Callable[[Sequence[Item]], None], ...] = ()

    def __add__(self, other: Plan) -> Plan:
        if both := self.weights.keys() & other.weights.keys():
            raise ValueError(
                f"Two interventions of one condition replace the same matrix: {min(both)}."
            )
        return Plan(
            self.edits + other.edits,
            {**self.weights, **other.weights},
            self.hooks + other.hooks,
            self.checks + other.checks,
        )

    @property
    def markers(self) -> list[Marker]:
        return [marker for edit in self.edits for marker in edit.markers]

    def at(self, layer: int) -> Plan:
        """The part that concerns one block."""
        edits = tuple(edit for edit in self.edits if edit.layer == layer)
        return Plan(
            edits, {slot: value for slot, value in self.weights.items() if slot[0] == layer}
        )

    @property
    def key(self) -> Hashable:
        return self.edits, tuple((slot, id(value)) for slot, value in self.weights.items())


class Intervention(ABC):
    """Something done to a model: a small value that can be printed, compared and sent to a worker."""

    @property
    def needs_examples(self) -> bool:
        """Whether it depends on more than the tokens that it is applied to."""
        return False

    @abstractmethod
    def plan(self, runner: Runner) -> Plan:
        """Check it against the model, and say what to do."""


def edit_hooks(net: Network, edits: Sequence[Edit], frame: Callable[[], Frame]) -> list[Hook]:
    def hook_for(edit: Edit) -> Hook:
        def change(values: Tensor, hook: Any) -> Tensor:
            return edit.change(values, frame())

        return net.hook_name(edit.layer, edit.site), change

    return [hook_for(edit) for edit in edits if edit.site not in SIDE_DOORS]


@contextmanager
def edited(net: Network, plan: Plan, frame: Callable[[], Frame]) -> Iterator[None]:
    """Attach a plan's edits and hooks. Its weights are the caller's concern."""
    with ExitStack() as stack:
        stack.enter_context(net.hooked([*edit_hooks(net, plan.edits, frame), *plan.hooks]))
        for edit in plan.edits:
            if edit.site in SIDE_DOORS:

                def change(values: Tensor, edit: Edit = edit) -> Tensor:
                    return edit.change(values, frame())

                stack.enter_context(SIDE_DOORS[edit.site](net, edit.layer, change))
        yield
