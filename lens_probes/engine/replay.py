"""The fast path: packed tokens, and each condition computed only from where it differs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from lens_probes.engine.batches import Batch
from lens_probes.engine.passes import ROWS, Block, Pass, capture, capture_shape
from lens_probes.engine.plan import Plan, edited
from lens_probes.models.kernels import fused, shortcuts
from lens_probes.models.network import Network
from lens_probes.models.packing import packed, packed_input
from lens_probes.models.weights import swapped


class Replay:
    """Runs one batch under many plans, keeping every block's input from one to the next.

    The plans are sorted by what they do to layer 0, then to layer 1, and so on. Each then starts
    at the first layer where it parts from the one before. Plans that differ in one layer only, as
    in a sweep, go through the later layers together when one alone would leave the batch small.
    """

    def __init__(
        self, net: Network, batch: Batch, plans: Sequence[Plan], sites: Collection[str]
    ) -> None:
        assert batch.packing is not None
        self.net, self.batch, self.plans, self.sites = net, batch, plans, sites
        self.packing, self.layers = batch.packing, range(net.n_layers)
        self.parts = [[plan.at(layer) for layer in self.layers] for plan in plans]
        numbers: dict[Hashable, int] = {}
        self.keys = [
            [numbers.setdefault((i, part.key), len(numbers)) for i, part in enumerate(row)]
            for row in self.parts
        ]
        # The other sites are read inside norms and MLPs, which must then see every token.
        lean = set(sites) <= {"post", "z", "q"}
        self.trim = lean and 2 * len(batch.nodes) < len(self.packing.place)
        self.shortcuts = [shortcuts(net, layer) if lean else [] for layer in self.layers]
        self.state = Pass(net, batch)
        self.inputs: list[Tensor] = []
        self.copies: dict[int, tuple[Batch, list[Block]]] = {}
        self.projections: dict[int, dict[str, Tensor]] = {}  # Of the layer at which passes start.

    def passes(self, budget: int) -> Iterator[Pass]:
        state, final = self.state, ("post", self.layers[-1])
        self._run_first()
        yield state
        size = max(len(self.packing.place), self.batch.tokens.numel() / 2)  # Attention is padded.
        together = 1 if self.sites else max(1, round(budget / size))
        previous = 0
        for members in self._groups(together):
            state.start, state.output = self._parting(previous, members[0]), None
            outputs = (
                self._run(members, state.start) if state.start < self.net.n_layers else state.final
            )
            logits = cache(
                lambda outputs=outputs: self.net.unembed(outputs).chunk(
                    len(outputs) // len(self.batch.nodes)
                )
            )
            for index, state.condition in enumerate(members):
                state.states[final] = outputs.chunk(len(members))[index]
                if len(members) > 1 and len(outputs) <= 2 * ROWS:  # One product serves them all.
                    state.output = lambda logits=logits, index=index: logits()[index]
                yield state
            previous = members[-1]

    def _parting(self, first: int, second: int) -> int:
        return next(
            (i for i in self.layers if self.keys[first][i] != self.keys[second][i]),
            self.net.n_layers,
        )

    def _groups(self, size: int) -> Iterator[list[int]]:
        """The plans after the first, in order, and in runs that differ only where they start."""
        order = sorted(range(len(self.plans)), key=self.keys.__getitem__)

        def kind(place: int) -> object:
            start = self._parting(order[place - 1], order[place])
            return (
                (start, self.keys[order[place]][start + 1 :])
                if start < self.net.n_layers
                else place
            )

        for _, places in groupby(range(1, len(order)), kind):
            run = [order[place] for place in places]
            yield from (run[first : first + size] for first in range(0, len(run), size))

    def _run_first(self) -> None:
        """Through the model's own forward pass, which shows what each block is called with."""
        with swapped(self.net, self.plans[0].weights, park=True), ExitStack() as stack:
            stack.enter_context(packed_input(self.net, self.packing))
            for layer in self.layers:
                stack.enter_context(self._prepared(self.batch, self.parts[0][layer], layer))
            stack.enter_context(self.net.hooked(self.state.taps(["post"], self.layers[-1:])))
            blocks, self.inputs = capture(
                self.net, self.batch.tokens, keep_inputs=len(self.plans) > 1
            )
        self.copies[1] = self.batch, blocks

    def _run(self, members: list[int], start: int) -> Tensor:
        """The last block's output at the read positions, for one member after another."""
        self.projections = {start: self.projections.get(start, {})}
        resid = torch.cat(
            [self._block(1, member, start, self.inputs[start]) for member in members], dim=1
        )
        del self.inputs[start + 1 :]
        for layer in self.layers[start + 1 :]:
            self.inputs.append(resid.chunk(len(members), dim=1)[-1])
            resid = self._block(len(members), members[0], layer, resid)
        return (
            resid[0]
            .unflatten(0, (len(members), -1))[:, self.batch.nodes.to(resid.device)]
            .flatten(0, 1)
        )

    def _block(self, count: int, member: int, layer: int, resid: Tensor) -> Tensor:
        if count not in self.copies:
            batch = self.batch.repeated(count)
            self.copies[count] = batch, capture_shape(self.net, batch.tokens)
        (batch, blocks), part = self.copies[count], self.parts[member][layer]
        projections = None if part.weights else self.projections.get(layer)
        with swapped(self.net, part.weights), self._prepared(batch, part, layer, projections):
            return blocks[layer](resid)

    @contextmanager
    def _prepared(
        self, batch: Batch, part: Plan, layer: int, projections: dict[str, Tensor] | None = None
    ) -> Iterator[None]:
        assert batch.packing is not None
        needed = batch.nodes if self.trim and layer == self.layers[-1] else None
        with (
            fused(self.shortcuts[layer]),
            edited(self.net, part, lambda: batch.frame),
            self.net.hooked(self.state.taps(self.sites, [layer])),
            packed(self.net, layer, batch.packing, needed=needed, projections=projections),
        ):
            yield
