"""Ways to edit attention on bridges that ignore what a hook writes to its scores or pattern."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lens_probes.models.network import Network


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
def editing_softmax(
    net: Network, layer: int, edit: Callable[[Tensor], Tensor], *, before: bool = False
) -> Iterator[None]:
    """Edit what leaves this attention's softmax, or what enters it, as `[batch, head, query, key]`."""

    class Editing(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if func is not nn.functional.softmax or args[0].ndim != 4:
                return func(*args, **kwargs)
            if before:
                return func(edit(args[0]), *args[1:], **kwargs)
            return edit(func(*args, **kwargs))

    def leave(*_: Any) -> None:
        inside.close()

    def enter(*_: Any) -> None:
        leave()  # In case Ctrl-C ended the last call, which skips even an always_call hook.
        inside.enter_context(Editing())

    attention = net.blocks[layer].attn
    with (
        ExitStack() as inside,
        attention.register_forward_pre_hook(enter),
        attention.register_forward_hook(leave, prepend=True, always_call=True),
    ):
        yield


# The sites that have no hook point, and the function that attaches an edit at each.
SITES_WITHOUT_HOOKS: dict[str, Callable[..., AbstractContextManager[None]]] = {
    "mask": editing_mask,
    "softmax_input": partial(editing_softmax, before=True),
    "softmax_output": editing_softmax,
}


def continues_cache(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the arguments of the first block hold keys from an earlier pass."""
    for value in (*args, *kwargs.values()):
        if hasattr(value, "get_seq_length"):
            return bool(value.get_seq_length())
        if hasattr(value, "past_keys"):
            return bool(value.past_keys.shape[1])
    return False
