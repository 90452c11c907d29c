"""The fast path: packed tokens, and each plan computed only from where it differs.

A plan starts at its first edited token, since earlier ones cannot change and their clean keys and
values serve. Plans that start at the same tokens form a *lane*. Within a lane, each plan also
starts at the first layer where it differs from the one before.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache

import torch
from jaxtyping import Int
from torch import Tensor

from lens_probes.engine.batches import Batch
from lens_probes.engine.blocks import Block, capture, capture_cheaply
from lens_probes.engine.lanes import Lane, Setting, prepared
from lens_probes.engine.passes import Pass, Recorder, Stage, final_stage
from lens_probes.engine.plan import Plan, Reach
from lens_probes.models.network import Network
from lens_probes.models.packing import packed_input
from lens_probes.models.weights import swapped

# A plan that reaches more than this share of the tokens runs on all, beside the other such plans.
_NEARLY_ALL = 0.9
Nodes = tuple[int, ...] | None  # None stands for all.


class Replay:
    """Runs one batch under many plans."""

    def __init__(
        self, net: Network, batch: Batch, plans: Sequence[Plan], stages: Collection[Stage] = ()
    ) -> None:
        assert batch.packing is not None
        self.net, self.batch, self.plans, self.stages = net, batch, plans, stages
        self.packing = batch.packing
        self._blocks: dict[int, list[Block]] = {}  # By the number of copies side by side.

    def passes(self, budget: int) -> Iterator[Pass]:
        lanes = self._lanes()
        is_partial = any(lanes)  # Neither None, for all nodes, nor empty.
        setting = self._run_clean(budget, keep_keys=is_partial)
        clean = setting.clean
        yield clean
        for member in lanes.pop((), []):
            yield Pass(self.net, self.batch, member, clean.states, clean, self.net.n_layers)
        # The lane of all nodes overwrites the clean inputs of the blocks, so it comes last.
        for nodes in sorted(lanes, key=lambda nodes: nodes is None):
            members = {member: self.plans[member] for member in [0, *lanes[nodes]]}
            yield from Lane(setting, members, _as_tensor(nodes)).passes()

    def _lanes(self) -> dict[Nodes, list[int]]:
        """The plans after the clean one, by the nodes that they can change."""
        reached_by = cache(self._reached)
        # An edit's reach is stated for the untouched model.
        is_untouched = not (self.plans[0].edits or self.plans[0].weights)
        lanes: dict[Nodes, list[int]] = {}
        for index, plan in enumerate(self.plans[1:], 1):
            reaches: frozenset[Hashable] = frozenset(edit.reach for edit in plan.edits)
            is_limited = is_untouched and not plan.weights and None not in reaches
            lanes.setdefault(reached_by(reaches) if is_limited else None, []).append(index)
        return lanes

    def _reached(self, reaches: frozenset[Reach]) -> Nodes:
        """The edited tokens, and all that follow them."""
        frame = self.batch.frame
        is_edited = torch.zeros_like(frame.positions, dtype=torch.bool)
        for reach in reaches:
            is_edited |= reach.places(frame)
        can_change = (is_edited.cumsum(1) > 0) & (frame.positions >= 0)
        nodes = self.packing.node[can_change].unique()
        if len(nodes) > _NEARLY_ALL * len(self.packing.place):
            return None
        return tuple(nodes.tolist()) if torch.isin(self.batch.nodes, nodes).any() else ()

    def _run_clean(self, budget: int, *, keep_keys: bool) -> Setting:
        """Through the model's own forward pass, which shows what each block is called with."""
        net, plan, recorder = self.net, self.plans[0], Recorder(self.net, self.batch)
        keys: list[dict[str, Tensor]] = [_WithoutQueries() for _ in net.blocks]
        with swapped(net, plan.weights, park=True), ExitStack() as stack:
            stack.enter_context(packed_input(net, self.packing))
            for layer in range(net.n_layers):
                keep = keys[layer] if keep_keys else None
                stack.enter_context(
                    prepared(self.batch, plan.at(layer), layer, recorder, self.stages, keep)
                )
            stack.enter_context(recorder.recording([final_stage(net)]))
            captured = capture(net, self.batch.tokens, keep_inputs=len(self.plans) > 1)
        self._blocks[1] = captured.blocks
        clean = Pass(net, self.batch, 0, recorder.states(self.stages))
        return Setting(clean, self.stages, budget, captured.inputs, keys, self._blocks_for)

    def _blocks_for(self, copies: int) -> list[Block]:
        if copies not in self._blocks:
            self._blocks[copies] = capture_cheaply(self.net, self.batch.tokens.repeat(copies, 1))
        return self._blocks[copies]


class _WithoutQueries(dict[str, Tensor]):
    """Keeps a layer's keys and values. Later plans need no clean queries."""

    def __setitem__(self, role: str, values: Tensor) -> None:
        if role != "q":
            super().__setitem__(role, values)


def _as_tensor(nodes: Nodes) -> Int[Tensor, "node"] | None:
    return None if nodes is None else torch.tensor(nodes)
