"""The fast path: packed tokens, and each condition computed only from where it differs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.engine.batches import Batch
from lens_probes.engine.blocks import Block, capture, capture_cheaply
from lens_probes.engine.passes import ROWS, Pass, Recorder, Stage, final_stage
from lens_probes.engine.plan import Plan, edited
from lens_probes.models.network import Network
from lens_probes.models.packing import packed, packed_input
from lens_probes.models.weights import swapped


class Replay:
    """Runs one batch under many plans, keeping every block's input from one plan to the next.

    The plans are sorted by what they do to layer 0, then to layer 1, and so on. Each then starts
    at the first layer where it differs from the one before. Plans that differ in one layer only, as
    in a sweep, go through the later layers side by side when one alone would leave the batch small.
    """

    def __init__(
        self, net: Network, batch: Batch, plans: Sequence[Plan], stages: Collection[Stage] = ()
    ) -> None:
        assert batch.packing is not None
        self.net, self.batch, self.plans, self.stages = net, batch, plans, stages
        self.packing, self.layers = batch.packing, range(net.n_layers)
        self.plan_at = [[plan.at(layer) for layer in self.layers] for plan in plans]
        # Number the distinct things that the plans do to a layer. The clean plan's come first.
        numbers: dict[Hashable, int] = {}
        self.keys = [
            [numbers.setdefault((layer, plan.key), len(numbers)) for layer, plan in enumerate(row)]
            for row in self.plan_at
        ]
        # The other sites are read inside norms and MLPs, which must then run in full.
        can_skip = {stage.site for stage in stages} <= {"post", "z", "q"}
        self.trim_last_block = can_skip and 2 * len(batch.nodes) < len(self.packing.place)
        self.recorder = Recorder(net, batch)
        self.inputs: list[Tensor] = []  # Of each block, under the plan that ran last.
        self.stacked: dict[int, tuple[Batch, list[Block]]] = {}  # By the number of copies.
        self.projections: dict[int, dict[str, Tensor]] = {}  # Of the layer at which passes start.

    def passes(self, budget: int) -> Iterator[Pass]:
        clean = self._run_clean()
        yield clean
        previous, outputs = 0, [clean.final]
        for members in self._groups(self._group_size(budget)):
            start = self._first_difference(previous, members[0])
            is_new = start < self.net.n_layers
            outputs = self._run(members, start) if is_new else outputs[-1:]
            for member, final, output in zip(members, outputs, self._logits(outputs), strict=True):
                states = self.recorder.states(self.stages) | {final_stage(self.net): final}
                differs_from = self._first_difference(0, member)
                yield Pass(self.net, self.batch, member, states, clean, differs_from, output)
            previous = members[-1]

    def _group_size(self, budget: int) -> int:
        """How many plans fit side by side."""
        if self.stages:
            return 1
        n_tokens = max(len(self.packing.place), self.batch.tokens.numel() / 2)  # Attention pads.
        return max(1, round(budget / n_tokens))

    def _first_difference(self, first: int, second: int) -> int:
        differing = (i for i in self.layers if self.keys[first][i] != self.keys[second][i])
        return next(differing, self.net.n_layers)

    def _groups(self, size: int) -> Iterator[list[int]]:
        """The plans after the clean one, sorted, in groups that differ only where they start."""
        order = sorted(range(len(self.plans)), key=self.keys.__getitem__)

        def start_and_rest(rank: int) -> object:
            start = self._first_difference(order[rank - 1], order[rank])
            if start == self.net.n_layers:  # A repeat of the plan before it stands alone.
                return rank
            return start, self.keys[order[rank]][start + 1 :]

        for _, ranks in groupby(range(1, len(order)), start_and_rest):
            alike = [order[rank] for rank in ranks]
            yield from (alike[first : first + size] for first in range(0, len(alike), size))

    def _run_clean(self) -> Pass:
        """Through the model's own forward pass, which shows what each block is called with."""
        with swapped(self.net, self.plans[0].weights, park=True), ExitStack() as stack:
            stack.enter_context(packed_input(self.net, self.packing))
            for layer in self.layers:
                stack.enter_context(self._prepared(self.batch, self.plan_at[0][layer], layer))
            stack.enter_context(self.recorder.recording([final_stage(self.net)]))
            captured = capture(self.net, self.batch.tokens, keep_inputs=len(self.plans) > 1)
        self.inputs, self.stacked[1] = captured.inputs, (self.batch, captured.blocks)
        return Pass(self.net, self.batch, 0, self.recorder.states(self.stages))

    def _run(self, members: list[int], start: int) -> list[Float[Tensor, "row d_model"]]:
        """The last block's output at the read tokens, for each member."""
        self.projections = {start: self.projections.get(start, {})}
        first_outputs = [self._block(1, member, start, self.inputs[start]) for member in members]
        resid = torch.cat(first_outputs, dim=1)
        del first_outputs, self.inputs[start + 1 :]
        for layer in self.layers[start + 1 :]:
            self.inputs.append(resid.chunk(len(members), dim=1)[-1])
            resid = self._block(len(members), members[0], layer, resid)
        by_member = resid[0].unflatten(0, (len(members), -1))
        return list(by_member[:, self.batch.nodes.to(resid.device)])

    def _logits(self, outputs: list[Tensor]) -> list[Callable[[], Tensor] | None]:
        """Where the members have few rows each, unembed them all in one product, which is faster."""
        if len(outputs) == 1 or sum(map(len, outputs)) > 2 * ROWS:
            return [None] * len(outputs)
        all_logits = cache(lambda: self.net.unembed(torch.cat(outputs)).chunk(len(outputs)))
        return [partial(lambda index: all_logits()[index], i) for i in range(len(outputs))]

    def _block(self, copies: int, member: int, layer: int, resid: Tensor) -> Tensor:
        if copies not in self.stacked:
            batch = self.batch.repeated(copies)
            self.stacked[copies] = batch, capture_cheaply(self.net, batch.tokens)
        (batch, blocks), plan = self.stacked[copies], self.plan_at[member][layer]
        projections = None if plan.weights else self.projections.get(layer)
        with swapped(self.net, plan.weights), self._prepared(batch, plan, layer, projections):
            return blocks[layer](resid)

    @contextmanager
    def _prepared(
        self, batch: Batch, plan: Plan, layer: int, projections: dict[str, Tensor] | None = None
    ) -> Iterator[None]:
        """Attach all that one block needs."""
        assert batch.packing is not None
        needed = batch.nodes if self.trim_last_block and layer == self.layers[-1] else None
        with (
            edited(self.net, plan, lambda: batch.frame),
            self.recorder.recording(stage for stage in self.stages if stage.layer == layer),
            packed(self.net, layer, batch.packing, needed=needed, projections=projections),
        ):
            yield
