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
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn

from lens_probes.models.network import Network
from lens_probes.models.weights import linear


@dataclass(frozen=True)
class Packing:
    """Which distinct token (node) fills each place of a padded batch, and one place for each node."""

    node: Int[Tensor, "batch pos"]
    place: Int[Tensor, "node"]

    def spread(self, values: Float[Tensor, "1 node ..."]) -> Float[Tensor, "batch pos ..."]:
        if len(self.place) < self.node.numel():
            values = values[0].index_select(0, self.node.flatten().to(values.device))[None]
        return values[0].unflatten(0, tuple(self.node.shape))

    def gather(self, values: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "1 node ..."]:
        values = values.flatten(0, 1)
        if len(self.place) < self.node.numel():
            values = values.index_select(0, self.place.to(values.device))
        return values[None]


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
        needed: The only nodes whose output will be read. The others skip what they can.
        projections: Queries, keys and values from an earlier call on the same input, which are
            then not computed again; or an empty dict, to be filled for a later call.
    """
    block = net.blocks[layer]
    known = dict(projections or {})
    n_nodes = len(packing.place)
    held: list[Tensor] = []

    def narrow(values: Tensor) -> Tensor:
        return values if needed is None else values[:, needed.to(values.device)]

    def widen(values: Tensor) -> Tensor:
        if needed is None:
            return values
        full = values.new_zeros(1, n_nodes, *values.shape[2:])
        full[:, needed.to(values.device)] = values
        return full

    def feed(role: str, values: Tensor) -> Tensor:
        return values[:, :0] if role in known else narrow(values) if role == "q" else values

    def spread(role: str, values: Tensor) -> Tensor:
        values = known[role] if role in known else widen(values) if role == "q" else values
        if projections is not None:
            projections[role] = values
        return packing.spread(values)

    def enter_bridge(module: nn.Module, args: Any, kwargs: Any) -> Any:
        # A bridge reads the batch's shape off its input, so it gets a stand-in that costs nothing.
        held[:] = [args[0] if args else kwargs["hidden_states"]]
        stand_in = held[0][:, :1].expand(*packing.node.shape, -1)
        return (
            ((stand_in, *args[1:]), kwargs)
            if args
            else (args, kwargs | {"hidden_states": stand_in})
        )

    def enter_hooked(module: nn.Module, args: Any, kwargs: Any) -> Any:
        names = ("query_input", "key_input", "value_input")
        return args, kwargs | {name: feed(name[0], kwargs[name]) for name in names}

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        return widen(output) if isinstance(output, Tensor) else (widen(output[0]), *output[1:])

    with ExitStack() as stack:
        keep = stack.enter_context
        enter = enter_bridge if net.is_bridge else enter_hooked
        keep(block.attn.register_forward_pre_hook(enter, with_kwargs=True))
        for role in "qkv":
            if net.is_bridge:
                module = linear(net, (layer, role))
                keep(module.register_forward_pre_hook(lambda m, a, r=role: feed(r, held[0])))
            else:
                module = getattr(block.attn, f"hook_{role}")
            keep(
                module.register_forward_hook(lambda m, a, out, r=role: spread(r, out), prepend=True)
            )
        if net.is_bridge:
            out = linear(net, (layer, "o"))
            keep(out.register_forward_pre_hook(lambda m, a: narrow(packing.gather(a[0]))))
        else:
            out = block.attn
            keep(out.hook_z.register_forward_hook(lambda m, a, z: narrow(packing.gather(z))))
        if needed is not None:
            keep(out.register_forward_hook(leave))
            if hasattr(block, "mlp"):
                keep(block.mlp.register_forward_pre_hook(lambda m, a: tuple(map(narrow, a))))
                keep(block.mlp.register_forward_hook(leave))
        yield


def packed_input(net: Network, packing: Packing) -> AbstractContextManager[Any]:
    """Pack the residual stream as it enters the first block."""
    return net.blocks[0].register_forward_pre_hook(lambda m, a: (packing.gather(a[0]), *a[1:]))


@contextmanager
def all_packed(net: Network, packing: Packing) -> Iterator[None]:
    """Pack the model's own forward pass, up to the end of the last block."""
    with packed_input(net, packing), ExitStack() as stack:
        for layer in range(net.n_layers):
            stack.enter_context(packed(net, layer, packing))
        yield
