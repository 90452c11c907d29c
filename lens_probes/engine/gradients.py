"""A forward pass that keeps its graph, for first-order estimates and saliency."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.engine.batches import Batch
from lens_probes.engine.passes import Block, capture
from lens_probes.engine.plan import Plan, edited
from lens_probes.models.kernels import fused, shortcuts
from lens_probes.models.network import Network, Stop
from lens_probes.models.packing import packed, packed_input
from lens_probes.models.weights import swapped


@dataclass
class Trace:
    """Activations by site and layer, with gradients on.

    A packed batch serves for z, and for the last block's output at the read positions.
    """

    net: Network
    batch: Batch
    values: dict[tuple[str, int], Tensor]
    blocks: list[Block]
    inputs: list[Tensor]
    projections: list[dict[str, Tensor]]

    def read(self, site: str, layer: int) -> Float[Tensor, "read d_model"]:
        values = self.values[site, layer].flatten(0, -2)
        return values[self.batch.nodes[self.batch.read_row].to(values.device)]

    def gradients(
        self, objective: Float[Tensor, ""], site: str, layers: Sequence[int]
    ) -> tuple[Tensor, ...]:
        return torch.autograd.grad(
            objective, [self.values[site, layer] for layer in layers], retain_graph=True
        )

    def heads_under(self, plan: Plan, layer: int) -> Float[Tensor, "batch pos head d_head"]:
        """One layer's z under another plan, from the same input."""
        part, found = plan.at(layer), []

        def leave(z: Tensor, hook: Any) -> None:
            found.append(z)
            raise Stop

        with (
            torch.no_grad(),
            swapped(self.net, part.weights),
            edited(self.net, Plan(part.edits, hooks=plan.hooks), lambda: self.batch.frame),
            self.net.hooked([(self.net.hook_name(layer, "z"), leave)]),
            _packed(self.net, self.batch, layer, {} if part.weights else self.projections[layer]),
            suppress(Stop),
        ):
            self.blocks[layer](self.inputs[layer].detach().clone())
        return found[0]


@contextmanager
def traced(
    net: Network, batch: Batch, plan: Plan, stages: Sequence[tuple[str, int]]
) -> Iterator[Trace]:
    """Run the blocks up to the last of these stages. The weights' own gradients are never touched."""
    values: dict[tuple[str, int], Tensor] = {}

    def keep(stage: tuple[str, int], value: Tensor) -> Tensor | None:
        values[stage] = value
        if len(values) == len(stages):
            raise Stop
        # A bridge shows a reshaped z, which joins the graph only if it is handed back.
        return value if stage[0] == "z" else None

    taps = [(net.hook_name(0, "pre"), lambda x, hook: x.detach().requires_grad_().clone())]
    taps += [
        (net.hook_name(stage[1], stage[0]), lambda x, hook, s=stage: keep(s, x)) for stage in stages
    ]
    projections: list[dict[str, Tensor]] = [{} for _ in net.blocks]
    with swapped(net, plan.weights, park=True), torch.enable_grad():
        with edited(net, plan, lambda: batch.frame), net.hooked(taps), ExitStack() as stack:
            if batch.packing is not None:
                stack.enter_context(packed_input(net, batch.packing))
            for layer, own in enumerate(projections):
                stack.enter_context(_packed(net, batch, layer, own))
            blocks, inputs = capture(net, batch.tokens, keep_inputs=True)
        yield Trace(net, batch, values, blocks, inputs, projections)


@contextmanager
def _packed(
    net: Network, batch: Batch, layer: int, projections: dict[str, Tensor]
) -> Iterator[None]:
    """The fast path's savings within one block, if the batch is packed."""
    with ExitStack() as stack:
        if batch.packing is not None:
            needed = batch.nodes if layer == net.n_layers - 1 else None
            stack.enter_context(fused(shortcuts(net, layer)))
            stack.enter_context(
                packed(net, layer, batch.packing, needed=needed, projections=projections)
            )
        yield
