"""The loop that every readout goes through."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lens_probes.arguments import at_least, one_of
from lens_probes.data.tokens import Encoder, Item
from lens_probes.engine.batches import Batch, group
from lens_probes.engine.checks import Checks
from lens_probes.engine.memory import reusing_memory
from lens_probes.engine.passes import Pass, plain_passes
from lens_probes.engine.plan import Intervention, Plan
from lens_probes.engine.replay import Replay
from lens_probes.models import identity, user_hooks, vocabulary
from lens_probes.models.custom_hooks import after_blocks
from lens_probes.models.network import Model, Network

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
Condition = tuple[Intervention, ...]


class RunOptions(TypedDict, total=False):
    """Keywords that every readout and study takes. Only `bos` changes a result.

    Attributes:
        bos: Whether a BOS token leads each prompt. Chat text never gets a second one.
        batch_tokens: Tokens to compute at a time: 1,024 on a CPU and 8,192 elsewhere. It is
            halved, and the batch tried again, when memory runs out.
        fast: False runs plain padded batches, with none of the engine's savings.
        cache: A folder for finished pieces of work, so that a rerun computes only what is missing.
        client: A `distributed.Client`, whose workers then compute the pieces.
    """

    bos: bool | None
    batch_tokens: int | None
    fast: bool
    cache: str | Path | None
    client: Any


class Runner:
    """A model with the settings of one call. `memo` holds what the call computes only once."""

    silent = False

    def __init__(
        self,
        model: Model,
        convention: Literal["lens", "hugging_face"] = "lens",
        /,
        *,
        bos: bool | None = None,
        batch_tokens: int | None = None,
        fast: bool = True,
        cache: str | Path | None = None,
        client: Any = None,
    ) -> None:
        one_of("bos", bos, (None, True, False))
        at_least(1, batch_tokens=batch_tokens)
        self.net = net = Network(model)
        if bos is None:
            bos = (
                vocabulary.lens_adds_bos(net)
                if convention == "lens"
                else vocabulary.hugging_face_adds_bos(net)
            )
        self.bos, self.fast, self.cache, self.client = bool(bos), fast, cache, client
        self.budget = batch_tokens or (1024 if net.device.type == "cpu" else 8192)
        self.encoder = Encoder(model.tokenizer, bos=self.bos)
        self.checks = Checks(net)
        self.memo: dict[Hashable, Any] = {}

    @cached_property
    def checksum(self) -> str:
        return identity.checksum(self.net)

    def plans(
        self, conditions: Sequence[Condition], items: Sequence[Item] = (), grow: int = 0
    ) -> list[Plan]:
        """Check conditions against the model, and against items that may `grow` by some tokens."""
        for item in items:
            if len(item.ids) + grow > self.net.n_ctx:
                raise ValueError(
                    f"{item.label or 'A prompt'} needs {len(item.ids) + grow} tokens, and the "
                    f"model's context holds {self.net.n_ctx}. Shorten it or leave it out."
                )
        plans = [sum((part.plan(self) for part in condition), Plan()) for condition in conditions]
        grown = [item.extended([0] * grow) for item in items] if grow else items
        for check in (
            dict.fromkeys(check for plan in plans for check in plan.checks) if items else ()
        ):
            check(grown)
        if not self.checks.causal():
            raise ValueError(
                f"{self.net.name} attends to later tokens, so no readout applies to it."
            )
        return plans

    def route(self, plans: Sequence[Plan]) -> tuple[bool, bool, bool]:
        """Whether to share tokens, to pad, and to run the model's own output head.

        A user's hook gets ordinary tensors with no padding, so that `[:, -1]` is the last token.
        """
        hooks = user_hooks.attached(self.net) + [name for plan in plans for name, _ in plan.hooks]
        whole = any(map(after_blocks, hooks)) or not self.checks.lens()
        share = self.fast and not hooks and not whole
        if share and not self.checks.fast():
            warnings.warn(
                f"The fast path fails its check on {self.net.name}; using the plain one.",
                stacklevel=2,
            )
            share = False
        return share, share or not (hooks or user_hooks.torch_hooks(self.net)), whole

    def batches(
        self,
        items: Sequence[Item],
        work: Callable[[list[Item]], T],
        *,
        share: bool,
        pad: bool = True,
        grow: int = 0,
        budget: int = 0,
    ) -> Iterator[tuple[list[int], T]]:
        """Do `work` on each batch. When memory runs out, go on with smaller ones."""
        budget = budget or self.budget
        pending = group(items, budget, share=share, pad=pad, grow=grow)
        with reusing_memory():
            while pending:
                try:
                    with (
                        self.net.evaluating(),
                        user_hooks.only_watched(self.net) if share else nullcontext(),
                    ):
                        outcome = work([items[index] for index in pending[0]])
                except (RuntimeError, MemoryError) as error:
                    if not _out_of_memory(error) or len(pending[0]) == 1 or budget == 1:
                        raise
                else:
                    yield pending.pop(0), outcome
                    continue
                torch.cuda.empty_cache()
                budget = self.budget = max(
                    1, min(budget, sum(len(items[i].ids) for i in pending[0])) // 2
                )
                left = [index for batch in pending for index in batch]
                regrouped = group(
                    [items[index] for index in left], budget, share=share, pad=pad, grow=grow
                )
                pending = [[left[index] for index in batch] for batch in regrouped]

    def passes(
        self, batch: Batch, plans: Sequence[Plan], sites: Collection[str] = (), whole: bool = False
    ) -> Iterator[Pass]:
        if batch.packing is None:
            return plain_passes(self.net, batch, plans, sites, whole=whole)
        return Replay(self.net, batch, plans, sites).passes(self.budget)

    def run(
        self,
        items: Sequence[Item],
        plans: Sequence[Plan],
        read: Callable[[Pass], T],
        sites: Collection[str] = (),
    ) -> Iterator[tuple[list[int], dict[int, T]]]:
        """For each batch, its items' indices and what `read` makes of each condition's pass."""
        share, pad, whole = self.route(plans)
        markers = list(dict.fromkeys(marker for plan in plans for marker in plan.markers))

        def work(some: list[Item]) -> dict[int, T]:
            batch = Batch(some, markers, share=share)
            readings = {}
            for state in self.passes(batch, plans, sites, whole=whole):
                require_finite(
                    state.per_read(state.final), [some[i] for i in batch.read_item.tolist()]
                )
                readings[state.condition] = read(state)
                bar.update(len(some))
            return readings

        with self.progress(len(items) * len(plans), "passes") as bar:
            yield from self.batches(items, work, share=share, pad=pad)

    def measure(
        self,
        items: Sequence[Item],
        plans: Sequence[Plan],
        read: Callable[[Pass], dict[str, Tensor]],
        sites: Collection[str] = (),
    ) -> Arrays:
        """Collect `read`'s tensors, one row an item, as arrays of `[condition, item, ...]`."""

        def as_arrays(state: Pass) -> Arrays:
            return {name: values.cpu().numpy() for name, values in read(state).items()}

        arrays: Arrays = {}
        for indices, readings in self.run(items, plans, as_arrays, sites):
            for condition, reading in readings.items():
                for name, values in reading.items():
                    if name not in arrays:
                        arrays[name] = np.empty(
                            (len(plans), len(items), *values.shape[1:]), values.dtype
                        )
                    arrays[name][condition, indices] = values
        return arrays

    def progress(self, total: int, label: str) -> Any:
        # Unless silent, TQDM_DISABLE decides.
        quiet: dict[str, Any] = {"disable": True} if self.silent else {}
        return tqdm(total=total, desc=label, delay=2, leave=False, **quiet)


def require_finite(values: Tensor, items: Sequence[Item]) -> None:
    """Raise unless each item's row holds numbers only."""
    broken = ~values.reshape(len(values), -1).isfinite().all(1)
    if broken.any():
        raise FloatingPointError(
            "The model computed NaN or infinity on "
            f"{items[int(broken.nonzero()[0])].label or 'a prompt'}. "
            "Check the intervention, or use bfloat16 or float32 in place of float16."
        )


def _out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        w in str(error) for w in words
    )
