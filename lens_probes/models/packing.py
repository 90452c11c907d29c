"""Run the blocks on distinct tokens only.

Everything in a block but attention treats tokens one by one. So the residual stream holds one row
per distinct token (no padding, no repeated prefix), and only attention sees the padded batch:
queries, keys and values are spread out after their projections, and its output is gathered again
before the output projection. Rotary angles, ALiBi and sliding windows stay the model's own.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lens_probes.models.network import Network


@dataclass(frozen=True)
class Packing:
    """The map between a padded batch and its distinct tokens, which we call nodes.

    Attributes:
        node: Which node fills each place of the padded batch.
        place: For each node, one place where it sits, as an index into the flattened batch.
        with_past: Only for a part of a batch, which `only` makes. It is `node` for all columns,
            those before the part too. Numbers past the part's last node count the whole batch's.
    """

    node: Int[Tensor, "batch pos"]
    place: Int[Tensor, "node"]
    with_past: Int[Tensor, "batch key"] | None = None

    def spread(self, values: Float[Tensor, "1 node ..."]) -> Float[Tensor, "batch pos ..."]:
        if not self._is_identity:
            values = values[0].index_select(0, self.node.flatten().to(values.device))[None]
        return values[0].unflatten(0, tuple(self.node.shape))

    def gather(self, values: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "1 node ..."]:
        values = values.flatten(0, 1)
        if not self._is_identity:
            values = values.index_select(0, self.place.to(values.device))
        return values[None]

    def only(self, kept: Int[Tensor, "kept"]) -> Packing:
        """These nodes alone, in the columns from the first of them on.

        The places of other nodes in those columns get node 0. What they compute is never read.
        """
        number = torch.arange(len(self.place)) + len(kept)
        number[kept] = torch.arange(len(kept))
        with_past, width = number[self.node], self.node.shape[1]
        row, column = self.place[kept] // width, self.place[kept] % width
        first = int(column.min())
        node = with_past.where(with_past < len(kept), 0)[:, first:]
        return Packing(node, row * (width - first) + column - first, with_past)

    def complete(
        self, values: Float[Tensor, "batch pos head d"], known: Float[Tensor, "node head d"]
    ) -> Float[Tensor, "batch key head d"]:
        """A part's keys or values in all columns. `known` has those of the whole batch's nodes."""
        assert self.with_past is not None
        table, n_heads = torch.cat([self.gather(values)[0], known]), known.shape[1]
        # Attention wants each head's keys side by side in memory, and would otherwise copy them.
        rows = self.with_past[:, None] * n_heads + torch.arange(n_heads)[:, None]
        by_head = table.flatten(0, 1).index_select(0, rows.flatten().to(table.device))
        return by_head.unflatten(0, tuple(rows.shape)).transpose(1, 2)

    def repeated(self, count: int) -> Packing:
        """For several copies of the batch, which share no node."""
        n_nodes, copy = len(self.place), torch.arange(count)[:, None]

        def stacked(numbers: Tensor) -> Tensor:
            shift = torch.where(numbers < n_nodes, copy[:, None], count - 1) * n_nodes
            return (numbers + shift).flatten(0, 1)

        with_past = None if self.with_past is None else stacked(self.with_past)
        places = self.place + copy * self.node.numel()
        return Packing(stacked(self.node), places.flatten(), with_past)

    @cached_property
    def _is_identity(self) -> bool:
        return torch.equal(self.place, torch.arange(self.node.numel()))


@contextmanager
def packed(
    net: Network,
    layer: int,
    packing: Packing,
    *,
    needed: Int[Tensor, "row"] | None = None,
    projections: dict[str, Tensor] | None = None,
) -> Iterator[None]:
    """Let one block take and return `[1, node, d_model]`. Enter it after attaching any edits.

    Args:
        needed: The only nodes whose output will be read. The others still give keys and values,
            but skip the query, the output projection and the MLP.
        projections: Queries, keys and values from an earlier call on the same input, which are
            then not computed again; or an empty dict, to be filled for a later call.
    """
    earlier = dict(projections or {})

    def narrow(values: Tensor) -> Tensor:
        """From all nodes to the needed ones."""
        return values if needed is None else values[:, needed.to(values.device)]

    def widen(values: Tensor) -> Tensor:
        """From the needed nodes to all, with zeros for the others."""
        if needed is None:
            return values
        widened = values.new_zeros(1, len(packing.place), *values.shape[2:])
        widened[:, needed.to(values.device)] = values
        return widened

    def feed(role: str, values: Tensor) -> Tensor:
        if role in earlier:
            return values[:, :0]
        return narrow(values) if role == "q" else values

    def spread(role: str, values: Tensor) -> Tensor:
        if role in earlier:
            values = earlier[role]
        elif role == "q":
            values = widen(values)
        if projections is not None:
            projections[role] = values
        return packing.spread(values)

    def widen_output(module: nn.Module, args: Any, output: Any) -> Any:
        return widen(output) if isinstance(output, Tensor) else (widen(output[0]), *output[1:])

    with ExitStack() as stack:
        attach = stack.enter_context
        attach(net.feeding_projections(layer, packing.node.shape, feed))
        for role in "qkv":
            attach(
                net.projection((layer, role)).register_forward_hook(
                    lambda _, args, output, role=role: spread(role, output), prepend=True
                )
            )
        attach(net.feeding_output(layer, lambda z: narrow(packing.gather(z))))
        if needed is not None:
            attach(net.projection((layer, "o")).register_forward_hook(widen_output))
            if net.has(layer, "mlp"):
                mlp = net.blocks[layer].mlp
                attach(mlp.register_forward_pre_hook(lambda _, args: tuple(map(narrow, args))))
                attach(mlp.register_forward_hook(widen_output))
        yield


def packed_input(net: Network, packing: Packing) -> AbstractContextManager[Any]:
    """Pack the residual stream as it enters the first block."""
    return net.blocks[0].register_forward_pre_hook(
        lambda _, args: (packing.gather(args[0]), *args[1:])
    )


@contextmanager
def all_packed(net: Network, packing: Packing) -> Iterator[None]:
    """Pack the model's own forward pass, up to the end of the last block."""
    with packed_input(net, packing), ExitStack() as stack:
        for layer in range(net.n_layers):
            stack.enter_context(packed(net, layer, packing))
        yield
