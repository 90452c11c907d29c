"""Attention's side doors: the key-value cache, and ways into bridges that ignore hooks there."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lens_probes.models.network import Network


class KeyValueCache:
    """The model's own cache for a left-padded batch. It keeps every key, in sliding windows too."""

    def __init__(self, net: Network, batch: int) -> None:
        self.net = net
        if net.is_bridge:
            from transformers import DynamicCache

            self.store = DynamicCache()
            forward = net.model.original_model.forward
            self._takes_positions = "position_ids" in inspect.signature(forward).parameters
        else:
            from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

            self.store = TransformerLensKeyValueCache.init_cache(net.cfg, net.device, batch)

    def arguments(self, positions: Int[Tensor, "batch key"], n_new: int) -> dict[str, Any]:
        """Arguments for a pass over the last `n_new` columns. Padding has position -1."""
        positions = positions.to(self.net.device)
        mask = (positions >= 0).long()
        if not self.net.is_bridge:
            return {"past_kv_cache": self.store, "attention_mask": mask[:, -n_new:]}
        options = {"past_key_values": self.store, "use_cache": True, "attention_mask": mask}
        if self._takes_positions:
            options["position_ids"] = positions[:, -n_new:].clamp(min=0)
        return options

    def keep(self, rows: Int[Tensor, "kept"]) -> None:
        if self.net.is_bridge:
            self.store.batch_select_indices(rows)
            return
        self.store.previous_attention_mask = self.store.previous_attention_mask[rows]
        for entry in self.store.entries:
            entry.past_keys, entry.past_values = entry.past_keys[rows], entry.past_values[rows]


@contextmanager
def editing_mask(net: Network, layer: int, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Edit the additive mask, as `[batch, head, query, key]`, that a bridge adds to its scores."""

    def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        if mask is None or mask.ndim != 4 or mask.dtype == torch.bool:
            raise ValueError(
                f"Knockout needs eager attention on {net.name}. Use lens_probes.load_model."
            )
        full = mask.expand(-1, net.n_heads, -1, -1)
        return args, kwargs | {"attention_mask": edit(full)}

    with net.blocks[layer].attn.register_forward_pre_hook(before, with_kwargs=True, prepend=True):
        yield


@contextmanager
def editing_softmax(net: Network, layer: int, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Edit the pattern, as `[batch, head, query, key]`, as it leaves this attention's softmax."""

    class Editing(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            output = func(*args, **(kwargs or {}))
            return edit(output) if func is nn.functional.softmax and output.ndim == 4 else output

    def leave(*_: Any) -> None:
        inside.close()

    def enter(*_: Any) -> None:
        leave()  # Ctrl-C skips even an always_call hook.
        inside.enter_context(Editing())

    attention = net.blocks[layer].attn
    with (
        ExitStack() as inside,
        attention.register_forward_pre_hook(enter),
        attention.register_forward_hook(leave, prepend=True, always_call=True),
    ):
        yield


# Sites that no hook point serves, and what edits each.
SIDE_DOORS = {"mask": editing_mask, "softmax": editing_softmax}


def continues_cache(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the arguments of the first block hold keys from an earlier pass."""
    for value in (*args, *kwargs.values()):
        if hasattr(value, "get_seq_length"):
            return bool(value.get_seq_length())
        if hasattr(value, "past_keys"):
            return bool(value.past_keys.shape[1])
    return False
