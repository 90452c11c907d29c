"""Run plans on the same nodes of a batch, keeping every block's input from one plan to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lens_probes.engine.batches import Batch
from lens_probes.engine.blocks import Block, capture_cheaply, supplying
from lens_probes.engine.grouping import PADDED_BUDGETS
from lens_probes.engine.passes import ROWS, Pass, Recorder, Stage, final_stage
from lens_probes.engine.plan import Plan, edited
from lens_probes.models.network import STREAM_SITES
from lens_probes.models.packing import packed
from lens_probes.models.weights import swapped

States = dict[tuple[str, int], Tensor]


class Reached(NamedTuple):
    """The nodes that some edits act on, and those that they can change: these and all later ones."""

    edited: tuple[int, ...]
    changed: tuple[int, ...]


NOTHING = Reached((), ())


class Setting(NamedTuple):
    """What all lanes of one batch share.

    Attributes:
        blocks: Ready for the whole batch.
        inputs: Of each block, in the clean run.
        keys: The clean keys and values of all nodes, by layer and role.
    """

    clean: Pass
    stages: Collection[Stage]
    budget: int
    blocks: list[Block]
    inputs: list[Tensor]
    keys: Mapping[tuple[int, str], Tensor]


class Lane:
    """Plans that can change the same nodes.

    The plans are sorted by what they do to layer 0, then to layer 1, and so on. Each then starts
    at the first layer where it differs from the one before. Plans that differ in one layer only, as
    in a sweep, go through the later layers side by side when one alone would leave the batch small.

    Args:
        plans: By their index, with the clean plan 0 first.
        reached: The nodes to compute. None means all.
    """

    def __init__(
        self, setting: Setting, plans: Mapping[int, Plan], reached: Reached | None
    ) -> None:
        self.setting, self.clean, self.net = setting, setting.clean, setting.clean.net
        self.layers = range(self.net.n_layers)
        self.plan_at = {i: [plan.at(layer) for layer in self.layers] for i, plan in plans.items()}
        # Number the distinct things that the plans do to a layer. The clean plan's come first.
        numbers: dict[Hashable, int] = {}
        self.keys = {
            i: [numbers.setdefault((layer, at.key), len(numbers)) for layer, at in enumerate(row)]
            for i, row in self.plan_at.items()
        }
        whole = self.clean.batch
        self.batch, self.inputs, states = whole, setting.inputs, self.clean.states
        self.rows = None  # The rows of a pass that this lane computes, unless it computes all.
        self.edited = None  # Which of its nodes are edited, if that is at most half of them.
        if reached is not None:
            nodes = torch.tensor(reached.changed)
            if 2 * len(reached.edited) <= len(nodes):
                self.edited = torch.searchsorted(nodes, torch.tensor(reached.edited))
            self.batch, self.rows = (
                whole.only(nodes),
                torch.isin(whole.nodes, nodes).nonzero()[:, 0],
            )
            self.inputs = [resid[:, nodes.to(resid.device)] for resid in setting.inputs]
            states = {stage: rows[self.rows.to(rows.device)] for stage, rows in states.items()}
        self.clean_inputs = [] if self.edited is None else list(self.inputs)
        self.recorder = Recorder(self.net, self.batch, states)
        self.stacked = {1: (whole, setting.blocks)} if reached is None else {}  # By copies.
        # Of the layer at which passes start, by that layer and whether all nodes have queries.
        self.projections: dict[tuple[int, bool], dict[str, Tensor]] = {}

    def passes(self) -> Iterator[Pass]:
        net, previous, finals = self.net, 0, [self.clean.final]
        for members in self._groups(self._group_size()):
            start = self._first_difference(previous, members[0])
            finals = self._run(members, start) if start < net.n_layers else finals[-1:]
            recorded = self.recorder.states(self.setting.stages)
            states: States = {s: self._all_rows(s, recorded[s]) for s in self.setting.stages}
            for member, final, output in zip(members, finals, self._logits(finals), strict=True):
                own_states = states | {final_stage(net): final}
                differs_from = self._first_difference(0, member)
                yield Pass(
                    net, self.clean.batch, member, own_states, self.clean, differs_from, output
                )
            previous = members[-1]

    def _group_size(self) -> int:
        """How many plans fit side by side. Attention sees the padded batch, so that counts too."""
        if self.setting.stages:
            return 1
        padded = self.clean.batch.tokens.numel() / (2 if self.rows is None else PADDED_BUDGETS)
        return max(1, round(self.setting.budget / max(self.inputs[0].shape[1], padded)))

    def _first_difference(self, first: int, second: int) -> int:
        differing = (i for i in self.layers if self.keys[first][i] != self.keys[second][i])
        return next(differing, self.net.n_layers)

    def _groups(self, size: int) -> Iterator[list[int]]:
        """The plans after the clean one, sorted, in groups that differ only where they start."""
        order = sorted(self.keys, key=self.keys.__getitem__)

        def start_and_rest(rank: int) -> object:
            start = self._first_difference(order[rank - 1], order[rank])
            if start == self.net.n_layers:  # A repeat of the plan before it stands alone.
                return rank
            return start, self.keys[order[rank]][start + 1 :]

        for _, ranks in groupby(range(1, len(order)), start_and_rest):
            alike = [order[rank] for rank in ranks]
            even = math.ceil(len(alike) / math.ceil(len(alike) / size))  # 6 + 6, and not 8 + 4.
            yield from (alike[first : first + even] for first in range(0, len(alike), even))

    def _run(self, members: list[int], start: int) -> list[Float[Tensor, "row d_model"]]:
        """The last block's output at the read tokens, for each member."""
        keys = ((start, True), (start, False))
        self.projections = {key: self.projections.get(key, {}) for key in keys}
        first_outputs = [self._first_block(member, start) for member in members]
        resid = torch.cat(first_outputs, dim=1)
        del first_outputs, self.inputs[start + 1 :]
        for layer in self.layers[start + 1 :]:
            self.inputs.append(resid.chunk(len(members), dim=1)[-1])
            resid = self._block(len(members), members[0], layer, resid)
        by_member = resid[0].unflatten(0, (len(members), -1))[:, self.batch.nodes.to(resid.device)]
        return [self._all_rows(final_stage(self.net), final) for final in by_member]

    def _first_block(self, member: int, layer: int) -> Tensor:
        """In a plan's first edited layer, only the edited tokens differ from the clean run."""
        if (
            self.edited is None
            or layer != self._first_difference(0, member)
            or layer == self.layers[-1]
            or self.setting.stages
            or _needs_all_tokens(self.plan_at[member][layer])
        ):
            return self._block(1, member, layer, self.inputs[layer])
        output = self._block(1, member, layer, self.inputs[layer], self.edited)
        clean, edited = (
            self.clean_inputs[layer + 1].to(output.device),
            self.edited.to(output.device),
        )
        return clean.index_copy(1, edited, output[:, edited])

    def _all_rows(self, stage: Stage, computed: Tensor) -> Tensor:
        """The rows that were not computed are those of the clean run."""
        if self.rows is None:
            return computed
        return self.clean.states[stage].index_copy(0, self.rows.to(computed.device), computed)

    def _logits(self, finals: list[Tensor]) -> list[Callable[[], Tensor] | None]:
        """Where the members have few rows each, unembed them all in one product, which is faster."""
        if len(finals) == 1 or sum(map(len, finals)) > 2 * ROWS:
            return [None] * len(finals)
        all_logits = cache(lambda: self.net.unembed(torch.cat(finals)).chunk(len(finals)))
        return [partial(lambda index: all_logits()[index], i) for i in range(len(finals))]

    def _block(
        self, copies: int, member: int, layer: int, resid: Tensor, needed: Tensor | None = None
    ) -> Tensor:
        if copies not in self.stacked:
            self.stacked[copies] = self._stack(copies)
        (batch, blocks), plan = self.stacked[copies], self.plan_at[member][layer]
        projections = None if plan.weights else self.projections.get((layer, needed is None))
        with (
            swapped(self.net, plan.weights, keep=True),
            prepared(batch, plan, layer, self.recorder, self.setting.stages, projections, needed),
        ):
            return blocks[layer](resid)

    def _stack(self, copies: int) -> tuple[Batch, list[Block]]:
        """The lane's batch several times side by side, and blocks that are ready for it."""
        batch, clean_keys, options = self.batch.repeated(copies), self.setting.keys, {}
        packing = batch.packing
        assert packing is not None

        def supply(layer: int, role: str, values: Tensor) -> Tensor:
            return packing.complete(values, clean_keys[layer, role])

        if packing.with_past is not None:
            options = supplying(self.net, packing.with_past.shape, batch.tokens.shape[1], supply)
        return batch, capture_cheaply(self.net, batch.tokens, **options)


@contextmanager
def prepared(
    batch: Batch,
    plan: Plan,
    layer: int,
    recorder: Recorder,
    stages: Collection[Stage],
    projections: dict[str, Tensor] | None = None,
    needed: Int[Tensor, "row"] | None = None,
) -> Iterator[None]:
    """Attach all that one block needs. The last two arguments are as in `packed`."""
    assert batch.packing is not None
    net = recorder.net
    # In the last block only the read tokens matter, unless a hook inside it needs every token.
    can_trim = (
        layer == net.n_layers - 1
        and 2 * len(batch.nodes) < len(batch.packing.place)
        and all(stage.site in ("post", "z", "q", "pattern") for stage in stages)
        and not _needs_all_tokens(plan)
    )
    if can_trim:
        needed = batch.nodes
    with (
        edited(net, plan, lambda: batch.frame),
        recorder.recording(stage for stage in stages if stage.layer == layer),
        packed(net, layer, batch.packing, needed=needed, projections=projections),
    ):
        yield


def _needs_all_tokens(plan: Plan) -> bool:
    """An edit of the MLP's or attention's output expects a row for every node."""
    return any(edit.site in STREAM_SITES for edit in plan.edits)
