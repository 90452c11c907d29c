"""A forward pass that keeps its graph, for first-order estimates and saliency."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.engine.batches import Batch
from lens_probes.engine.blocks import Captured, capture
from lens_probes.engine.plan import Plan, edited_with_context
from lens_probes.models.network import STREAM_SITES, Network, Stop
from lens_probes.models.packing import packed, packed_input
from lens_probes.models.weights import swapped


@dataclass(frozen=True)
class Trace:
    """Activations by site and layer, with gradients on.

    A packed batch serves for z, and for the last block's output at the read positions.
    """

    net: Network
    batch: Batch
    values: dict[tuple[str, int], Tensor]
    captured: Captured
    projections: list[dict[str, Tensor]]

    def read(self, site: str, layer: int) -> Float[Tensor, "read d_model"]:
        values = self.values[site, layer].flatten(0, -2)
        return values[self.batch.nodes[self.batch.read_row].to(values.device)]

    def gradients(
        self, objective: Float[Tensor, ""], site: str, layers: Sequence[int]
    ) -> tuple[Tensor, ...]:
        activations = [self.values[site, layer] for layer in layers]
        return torch.autograd.grad(objective, activations, retain_graph=True)

    def heads_under(self, plan: Plan, layer: int) -> Float[Tensor, "batch pos head d_head"]:
        """One layer's z under another plan, from the same input."""
        in_layer, outputs = plan.at(layer), []

        def leave(z: Tensor) -> None:
            outputs.append(z)
            raise Stop

        projections = {} if in_layer.weights else self.projections[layer]
        with (
            torch.no_grad(),
            swapped(self.net, in_layer.weights, keep=True),
            edited_with_context(self.net, Plan(in_layer.edits, hooks=plan.hooks), self.batch.frame),
            self.net.watching(layer, "z", leave),
            _packed_if_possible(self.net, self.batch, layer, projections),
            suppress(Stop),
        ):
            self.captured.blocks[layer](self.captured.inputs[layer].detach().clone())
        return outputs[0]


@contextmanager
def traced(
    net: Network, batch: Batch, plan: Plan, stages: Sequence[tuple[str, int]]
) -> Iterator[Trace]:
    """Run the blocks up to the last of these stages. The weights' own gradients are never touched."""
    if any(parameter.is_inference() for parameter in net.blocks[0].parameters()):
        raise ValueError(
            "This model was loaded under torch.inference_mode(), so it allows no gradients. Load "
            "it outside that block."
        )
    values: dict[tuple[str, int], Tensor] = {}
    projections: list[dict[str, Tensor]] = [{} for _ in net.blocks]

    def keep(stage: tuple[str, int], value: Tensor) -> None:
        values[stage] = value
        if len(values) == len(stages):
            raise Stop

    def keep_z(z: Tensor, hook: Any, layer: int) -> Tensor:
        # A reshaped view joins the graph only if the rest of the pass goes on from it.
        by_head = net.by_head(z)
        keep(("z", layer), by_head)
        return by_head.reshape(z.shape)

    def start_graph(resid: Tensor, hook: Any) -> Tensor:
        return resid.detach().requires_grad_().clone()

    with swapped(net, plan.weights, park=True, keep=True), torch.enable_grad():
        with edited_with_context(net, plan, batch.frame), ExitStack() as stack:
            attach = stack.enter_context
            attach(net.hooked([(net.hook_name(0, "pre"), start_graph)]))
            for site, layer in stages:
                if site == "z":
                    attach(net.hooked([(net.hook_name(layer, "z"), partial(keep_z, layer=layer))]))
                else:
                    attach(net.watching(layer, site, partial(keep, (site, layer))))
            if batch.packing is not None:
                attach(packed_input(net, batch.packing))
            trim = not any(edit.site in STREAM_SITES for edit in plan.edits)
            for layer in range(net.n_layers):
                attach(_packed_if_possible(net, batch, layer, projections[layer], trim=trim))
            captured = capture(net, batch.tokens, keep_inputs=True)
        yield Trace(net, batch, values, captured, projections)


def _packed_if_possible(
    net: Network, batch: Batch, layer: int, projections: dict[str, Tensor], *, trim: bool = True
) -> AbstractContextManager[None]:
    """The fast path's savings within one block, if the batch is packed."""
    if batch.packing is None:
        return nullcontext()
    needed = batch.nodes if layer == net.n_layers - 1 and trim else None
    return packed(net, layer, batch.packing, needed=needed, projections=projections)
