"""The hooks that the user has left on a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lens_probes.models.network import Network

_LIBRARIES = ("transformer_lens.", "transformers.", "accelerate.", "torch.", "lens_probes.")


def attached(net: Network) -> list[str]:
    """The names of the hook points that carry a hook now."""
    return [name for name, point in net.points.items() if point._forward_hooks]


def torch_hooks(net: Network) -> list[tuple[dict[int, Any], int]]:
    """The user's plain PyTorch hooks, each as the table that holds it and its key there."""
    tables = (
        table for m in net.model.modules() for table in (m._forward_pre_hooks, m._forward_hooks)
    )
    return [
        (table, key)
        for table in tables
        for key, hook in table.items()
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_LIBRARIES)
    ]


@contextmanager
def bare(net: Network) -> Iterator[None]:
    """Set the user's hooks aside."""
    points = {net.points[name] for name in attached(net)}
    own = [(point._forward_hooks, key) for point in points for key in point._forward_hooks]
    with _replaced(own + torch_hooks(net), lambda hook: lambda *args: None):
        yield


def only_watched(net: Network) -> AbstractContextManager[None]:
    """Let plain PyTorch hooks look at packed tokens, but not edit what they would misread."""

    def guard(hook: Callable[..., Any]) -> Callable[..., None]:
        def guarded(module: nn.Module, *seen: Any) -> None:
            tensors = [leaf for leaf in tree_leaves(seen) if isinstance(leaf, Tensor)]
            versions = [tensor._version for tensor in tensors]
            returned = hook(module, *seen)
            if returned is not None or versions != [tensor._version for tensor in tensors]:
                raise ValueError(
                    f"A PyTorch hook edits {type(module).__name__}, whose tokens the fast path "
                    "packs. Pass fast=False, or use a TransformerLens hook."
                )

        return guarded

    return _replaced(torch_hooks(net), guard)


@contextmanager
def _replaced(
    hooks: list[tuple[dict[int, Any], int]], change: Callable[[Any], Any]
) -> Iterator[None]:
    with ExitStack() as stack:
        for table, key in hooks:
            stack.callback(table.__setitem__, key, table[key])
            table[key] = change(table[key])
        yield
