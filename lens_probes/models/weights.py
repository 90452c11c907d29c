"""The matrices inside the blocks, always as `[out, in]`, wherever each model class keeps them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from lens_probes.models.network import Network

Slot = tuple[int, str]  # A layer and a role: q, k, v, o, gate, in or out.
ATTENTION, MLP = ("q", "k", "v", "o"), ("gate", "in", "out")

# Checkpoints that store QKV as one matrix. A bridge can tell; a HookedTransformer has forgotten.
_FUSED_QKV = ("GPT2", "GPTNeoX", "GPTBigCode", "Bloom", "Phi3", "QWenLM")
_FUSED_GATE = ("Phi3",)


@dataclass(frozen=True)
class Matrix:
    """One matrix of the checkpoint. It has several roles where the checkpoint fuses them."""

    layer: int
    roles: tuple[str, ...]

    @property
    def part(self) -> str:
        return "attn" if self.roles[0] in ATTENTION else "mlp"

    @property
    def name(self) -> str:
        """Such as `attn.qkv`, `attn.o` or `mlp.gate_in`."""
        return f"{self.part}.{('' if self.part == 'attn' else '_').join(self.roles)}"

    @property
    def source(self) -> str:
        """The role whose input this matrix shares."""
        return {"k": "q", "v": "q", "gate": "in"}.get(self.roles[0], self.roles[0])


def matrices(net: Network, layer: int) -> list[Matrix]:
    """A block's matrices in the order in which they run. Experts of a mixture are left out."""
    block = net.blocks[layer]
    if net.is_bridge:
        fused_qkv = "qkv" in block.attn.submodules
        fused_gate = "JointGateUp" in type(getattr(block, "mlp", None)).__name__
    else:
        architecture = net.cfg.original_architecture or ""
        fused_qkv = architecture.startswith(_FUSED_QKV)
        fused_gate = architecture.startswith(_FUSED_GATE)
    groups: list[tuple[str, ...]] = [("q", "k", "v")] if fused_qkv else [("q",), ("k",), ("v",)]
    groups.append(("o",))
    if _parameter(net, (layer, "out")) is not None:
        groups += [("gate", "in")] if fused_gate else [("gate",), ("in",)]
        groups.append(("out",))
    return [
        Matrix(layer, roles)
        for roles in groups
        if all(_parameter(net, (layer, role)) is not None for role in roles)
    ]


def mixtures(net: Network) -> list[nn.Module]:
    """The MLPs that are not a plain pair or triple of matrices."""
    blocks = enumerate(net.blocks)
    return [
        b.mlp
        for layer, b in blocks
        if hasattr(b, "mlp") and _parameter(net, (layer, "out")) is None
    ]


def slots(net: Network) -> list[Slot]:
    every = (matrix for layer in range(net.n_layers) for matrix in matrices(net, layer))
    return [(matrix.layer, role) for matrix in every for role in matrix.roles]


def block_size(net: Network) -> int:
    """How many weights the blocks' matrices hold, any experts included."""
    extra = sum(p.numel() for mlp in mixtures(net) for p in mlp.parameters() if p.ndim > 1)
    return extra + sum(
        own.numel() for slot in slots(net) if (own := _parameter(net, slot)) is not None
    )


def read(net: Network, slot: Slot) -> Float[Tensor, "out in"]:
    """The weights in a slot. The result may be a view: do not write to it."""
    parameter = _parameter(net, slot)
    if parameter is None or parameter.is_meta:
        raise ValueError(
            f"The {slot[1]} matrix of layer {slot[0]} is missing or offloaded to disk."
        )
    stored, plain = _layout(net, slot)
    return rearrange(parameter.data, f"{stored} -> {plain}")


def output_bias(net: Network, layer: int) -> Float[Tensor, "d_model"]:
    """The bias of attention's output projection."""
    bias = linear(net, (layer, "o")).bias if net.is_bridge else net.blocks[layer].attn.b_O
    return torch.zeros(net.cfg.d_model) if bias is None else bias.data


@contextmanager
def swapped(net: Network, weights: Mapping[Slot, Tensor], *, park: bool = False) -> Iterator[None]:
    """Run with other weights. The originals are set aside whole, never overwritten.

    With `park` they wait on the CPU, so that the device never holds two models.
    """

    def restore(parameter: Tensor, original: Tensor) -> None:
        parameter.data = original.to(parameter.device)

    with ExitStack() as stack:
        for slot, matrix in weights.items():
            parameter = _parameter(net, slot)
            assert parameter is not None
            stored, plain = _layout(net, slot)
            sizes = {"head": parameter.shape[0]} if "head" in stored else {}
            new = rearrange(matrix, f"{plain} -> {stored}", **sizes).to(parameter.data)
            stack.callback(restore, parameter, parameter.data.cpu() if park else parameter.data)
            parameter.data = new
        yield


@contextmanager
def watching_input(net: Network, slot: Slot, see: Callable[[Tensor], None]) -> Iterator[None]:
    """Show `see` the true input of a matrix (after any norm's gain), as `[token, in]`."""
    layer, role = slot
    block = net.blocks[layer]

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        values = args[0] if args else kwargs["query_input"]
        if values.ndim == 4:  # use_split_qkv_input gives every head its own copy.
            values = values[:, :, 0]
        see(values.flatten(0, -2))

    def after(module: nn.Module, args: Any, output: Tensor) -> None:
        see(output.flatten(2).flatten(0, 1))

    if net.is_bridge:
        handle = linear(net, slot).register_forward_pre_hook(before, with_kwargs=True)
    elif role in ("o", "out"):
        handle = (block.attn.hook_z if role == "o" else block.mlp.hook_post).register_forward_hook(
            after
        )
    else:
        module = block.attn if role in ATTENTION else block.mlp
        handle = module.register_forward_pre_hook(before, with_kwargs=True)
    with handle:
        yield


def is_processed(net: Network) -> bool:
    """Whether TransformerLens has folded or centred the checkpoint's weights."""
    if net.is_bridge:
        return bool(net.model._weights_processed)
    attn = net.blocks[0].attn
    folded = str(net.cfg.normalization_type).endswith("Pre")
    out = attn.W_O.data.float()
    centred = out.mean(-1).abs().max() < 1e-3 * out.abs().mean()
    folded_values = attn.b_Q.any() and not attn.b_V.any()
    return bool(folded or centred or folded_values)


def require_unprocessed(net: Network) -> None:
    if is_processed(net):
        backend = "" if net.is_bridge else ", backend='hooked'"
        also = (
            ""
            if net.is_bridge
            else f" or HookedTransformer.from_pretrained_no_processing({net.name!r})"
        )
        raise ValueError(
            "This model's weights are processed (folded or centred), so they are not the "
            "checkpoint's and pruning them gives another model. Load it unprocessed: "
            f"lens_probes.load_model({net.name!r}{backend}){also}."
        )


def linear(net: Network, slot: Slot) -> Any:
    """The module that holds a bridge's matrix, or None."""
    layer, role = slot
    parent = getattr(net.blocks[layer], "attn" if role in ATTENTION else "mlp", None)
    return getattr(getattr(parent, "_modules", {}).get(role), "original_component", None)


def _parameter(net: Network, slot: Slot) -> Tensor | None:
    layer, role = slot
    if net.is_bridge:
        return getattr(linear(net, slot), "weight", None)
    if role in ATTENTION:
        own = net.blocks[layer].attn._parameters
        return own.get(f"_W_{role.upper()}", own.get(f"W_{role.upper()}"))
    return getattr(getattr(net.blocks[layer], "mlp", None), "_parameters", {}).get(f"W_{role}")


def _layout(net: Network, slot: Slot) -> tuple[str, str]:
    """Einops patterns for a matrix as it is stored and as `[out, in]`."""
    if net.is_bridge:
        transposed = not isinstance(linear(net, slot), torch.nn.Linear)  # GPT-2's Conv1D.
        return ("i o" if transposed else "o i"), "o i"
    if slot[1] == "o":
        return "head i o", "o (head i)"
    return ("head i o", "(head o) i") if slot[1] in ATTENTION else ("i o", "o i")
