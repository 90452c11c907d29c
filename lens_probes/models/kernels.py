"""Compute with PyTorch's fused kernels what a block spells out in many small steps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lens_probes.models.network import Shortcut


def gelu_tanh(x: Tensor) -> Tensor:
    """GPT-2's activation function."""
    if x.dtype.itemsize < 4 or not x.is_cpu or x.requires_grad:
        return nn.functional.gelu(x, approximate="tanh")
    root = math.sqrt(8 / math.pi)  # (1 + tanh u) / 2 = sigmoid 2u, which a CPU computes faster.
    return torch.addcmul(x.new_tensor(root), x, x, value=0.044715 * root).mul_(x).sigmoid_().mul_(x)


@contextmanager
def fused(shortcuts: list[Shortcut]) -> Iterator[None]:
    """Give each slow step an empty input, and supply its output. Hooks inside it see nothing."""
    withheld: list[Tensor] = []

    def withhold(module: nn.Module, args: Any) -> Tensor:
        withheld.append(args[0])
        return args[0][:0]

    with ExitStack() as stack:
        for first, last, function in shortcuts:
            stack.enter_context(first.register_forward_pre_hook(withhold))
            stack.enter_context(
                last.register_forward_hook(lambda *_, compute=function: compute(withheld.pop()))
            )
        yield
