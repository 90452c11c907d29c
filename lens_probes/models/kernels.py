"""Compute with PyTorch's fused kernels what a block spells out in many small steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lens_probes.models.network import Network

# A step's first and last module, and one call that computes the same.
Shortcut = tuple[nn.Module, nn.Module, Callable[[Tensor], Tensor]]


def _gelu_tanh(x: Tensor) -> Tensor:
    if x.dtype.itemsize < 4 or not x.is_cpu or x.requires_grad:
        return nn.functional.gelu(x, approximate="tanh")
    root = math.sqrt(8 / math.pi)  # (1 + tanh u) / 2 = sigmoid 2u, which a CPU computes faster.
    return torch.addcmul(x.new_tensor(root), x, x, value=0.044715 * root).mul_(x).sigmoid_().mul_(x)


def shortcuts(net: Network, layer: int) -> list[Shortcut]:
    """GPT-2's GELU, and a bridge's LayerNorms. Together they are a tenth of its time on a CPU."""
    block = net.blocks[layer]
    mlp = getattr(block, "mlp", None)
    if not net.is_bridge:
        spelled_out = net.cfg.act_fn == "gelu_new" and type(mlp).__name__ == "MLP"
        return [(block.mlp.hook_pre, block.mlp.hook_post, _gelu_tanh)] if spelled_out else []
    found: list[Shortcut] = []
    activation = getattr(getattr(mlp, "original_component", None), "act", None)
    if activation is not None and type(activation).__name__ == "NewGELUActivation":
        found.append((activation, activation, _gelu_tanh))
    for norm in (getattr(block, name) for name in ("ln1", "ln2") if name in block.submodules):
        if type(norm.original_component) is nn.LayerNorm and not net.model.compatibility_mode:
            found.append((norm, norm, norm.original_component))
    return found


@contextmanager
def fused(steps: list[Shortcut]) -> Iterator[None]:
    """Each step gets an empty input, and its output is then supplied. Hooks inside it see nothing."""
    held: list[Tensor] = []

    def withhold(module: nn.Module, args: Any) -> Tensor:
        held.append(args[0])
        return args[0][:0]

    with ExitStack() as stack:
        for first, last, function in steps:
            stack.enter_context(first.register_forward_pre_hook(withhold))
            stack.enter_context(
                last.register_forward_hook(lambda m, a, out, f=function: f(held.pop()))
            )
        yield
