"""Make a user's own TransformerLens hook do on every model class what it says."""

from __future__ import annotations

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor

from lens_probes.models.network import Hook, Network


def after_blocks(name: str) -> bool:
    return name.startswith(("ln_final", "unembed", "hook_unembed"))


def effective(net: Network, hook: Hook, ignores_writes: Callable[[str], bool]) -> list[Hook]:
    """The hooks to attach for one of the user's."""
    name, function = hook
    if name not in net.points:
        close = get_close_matches(name, net.points, n=1)
        raise ValueError(
            f"{net.name} has no hook {name!r}." + "".join(f" Did you mean {c!r}?" for c in close)
        )
    mid = re.fullmatch(r"blocks\.(\d+)\.hook_resid_mid", name)
    if mid and net.is_bridge:
        return _through_attention(net, int(mid[1]), function)
    site = {"hook_attn_scores": "scores", "hook_pattern": "pattern"}.get(name.rpartition(".")[2])
    if site and ignores_writes(site):
        raise ValueError(
            f"{net.name} ignores what a hook writes to {name}. Use lens_probes.knockout."
        )
    return [hook]


def _through_attention(net: Network, layer: int, function: Callable[..., Any]) -> list[Hook]:
    """A bridge's hook_resid_mid feeds the MLP alone, so add the change to attention's output."""
    held: list[Tensor] = []
    point = net.points[net.hook_name(layer, "mid")]

    def remember(resid: Tensor, hook: Any) -> None:
        held[:] = [resid]

    def change(attn_out: Tensor, hook: Any) -> Tensor:
        before = held.pop() + attn_out
        copy = torch.clone(before)
        after = function(copy, hook=point)
        return attn_out + ((copy if after is None else after) - before)

    return [(net.hook_name(layer, "pre"), remember), (net.hook_name(layer, "attn"), change)]
