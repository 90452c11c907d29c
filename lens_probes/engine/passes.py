"""A pass over one batch, and the plain way to make it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lens_probes.engine.batches import Batch
from lens_probes.engine.plan import Plan, edited
from lens_probes.models import user_hooks
from lens_probes.models.network import Hook, Network, Stop, hidden_of
from lens_probes.models.packing import Packing, all_packed
from lens_probes.models.weights import swapped

Block = Callable[[Tensor], Tensor]
ROWS = 128  # To unembed at a time: enough to run at full speed, and 26 MB of gpt2's logits.


@dataclass
class Pass:
    """What one condition did to one batch, at the distinct positions that its items read.

    Attributes:
        condition: The index of the plan. 0, the reference, always runs first.
        start: The layers before this one are the same as in the previous pass.
        output: Gives the logits, where they do not come from unembedding `final` by itself.
    """

    net: Network
    batch: Batch
    condition: int = 0
    start: int = 0
    states: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    output: Callable[[], Float[Tensor, "row vocab"]] | None = None

    @property
    def final(self) -> Float[Tensor, "row d_model"]:
        return self.states["post", self.net.n_layers - 1]

    def logits(self, rows: slice = slice(None)) -> Float[Tensor, "row vocab"]:
        return self.net.unembed(self.final[rows]) if self.output is None else self.output()[rows]

    def per_read(self, values: Float[Tensor, "row ..."]) -> Float[Tensor, "read ..."]:
        return values[self.batch.read_row.to(values.device)]

    def keep(self, site: str, layer: int, values: Tensor) -> None:
        inside_attention = site in ("q", "z")
        rows = self.batch.places if inside_attention else self.batch.nodes
        values = values.flatten(0, -3 if inside_attention else -2)
        self.states[site, layer] = values[rows.to(values.device)]

    def taps(self, sites: Collection[str], layers: Sequence[int]) -> list[Hook]:
        return [
            (self.net.hook_name(layer, site), lambda x, hook, s=site, at=layer: self.keep(s, at, x))
            for site in sites
            for layer in layers
        ]


def plain_passes(
    net: Network,
    batch: Batch,
    plans: Sequence[Plan],
    sites: Collection[str],
    *,
    whole: bool = False,
) -> Iterator[Pass]:
    """An ordinary forward pass per plan; with `whole`, through the model's own output head."""
    for condition, plan in enumerate(plans):
        state = Pass(net, batch, condition)
        taps = state.taps(sites, range(net.n_layers)) + state.taps(["post"], [net.n_layers - 1])
        fired: set[str] = set()
        taps += [
            (name, lambda x, hook, name=name, fired=fired: fired.add(name))
            for name, _ in plan.hooks
        ]
        with (
            swapped(net, plan.weights, park=True),
            edited(net, plan, lambda: batch.frame),
            net.hooked(taps),
        ):
            if whole:
                logits = net(batch.tokens)
                state.output = logits.flatten(0, 1)[batch.places.to(logits.device)].float
            else:
                net.run_blocks(batch.tokens)
        if idle := {name for name, _ in plan.hooks} - fired:
            raise ValueError(
                f"The hook {min(idle)} never fires on this model, so it has no effect."
            )
        yield state


def embed(net: Network, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
    """The input of the first block."""
    found = []

    def enter(module: nn.Module, args: Any) -> None:
        found.append(args[0])
        raise Stop

    with net.blocks[0].register_forward_pre_hook(enter), suppress(Stop):
        net(tokens)
    return found[0]


def capture(
    net: Network, tokens: Int[Tensor, "batch pos"], *, keep_inputs: bool = False
) -> tuple[list[Block], list[Tensor]]:
    """Run the blocks, and return each as a function of the residual stream alone, with its input.

    A block needs the masks and position data that the model computed for a batch of this shape.
    """
    blocks: list[Block] = []
    inputs: list[Tensor] = []

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        rest = args[1:]
        blocks.append(lambda resid: hidden_of(module(resid, *rest, **kwargs)))
        if keep_inputs:
            inputs.append(args[0])

    with ExitStack() as stack:
        for block in net.blocks:
            stack.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
        stack.enter_context(net.blocks[-1].register_forward_hook(_stop))
        with suppress(Stop):
            net(tokens)
    return blocks, inputs


def capture_shape(net: Network, tokens: Int[Tensor, "batch pos"]) -> list[Block]:
    """Only the blocks' arguments are wanted, so one token can stand for the whole batch."""
    with (
        user_hooks.bare(net),
        all_packed(net, Packing(torch.zeros_like(tokens), torch.zeros(1, dtype=torch.long))),
    ):
        return capture(net, tokens)[0]


def _stop(module: nn.Module, args: Any, output: Any) -> None:
    raise Stop
