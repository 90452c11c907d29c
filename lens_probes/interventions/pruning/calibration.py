"""Windows of calibration text, and their activations block by block."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lens_probes.data.text import as_texts
from lens_probes.engine.passes import capture, capture_shape, embed
from lens_probes.engine.runner import Runner
from lens_probes.interventions.pruning.pruners import add_outer_products
from lens_probes.models.network import Stop
from lens_probes.models.weights import watching_input


def windows(
    runner: Runner, source: Any, samples: int, length: int | None, seed: int
) -> Int[Tensor, "sample pos"]:
    """Random windows of random long documents, as the authors take them from C4.

    Where few documents are long enough (WikiText's rows are paragraphs), the windows come from all
    of them joined. A text with no room for `samples` windows is cut into as many as it holds.
    """
    net = runner.net
    if isinstance(source, Tensor):
        if source.ndim != 2 or source.is_floating_point() or not source.numel():
            raise ValueError(
                f"Token ids must be integers of shape [sample, pos], not {source.dtype} "
                f"{list(source.shape)}."
            )
        if source.min() < 0 or source.max() >= net.cfg.d_vocab:
            raise ValueError(f"Token ids must lie in 0-{net.cfg.d_vocab - 1}.")
        length = source.shape[1]
    if length is not None and length > net.n_ctx:
        raise ValueError(f"Windows of {length} tokens exceed the model's context of {net.n_ctx}.")
    if isinstance(source, Tensor):
        return source.long().cpu()
    texts = as_texts(source, "calibration")
    length = length or min(net.n_ctx, 2048)
    documents = [runner.encoder.document(text) for text in texts if len(text) >= length]
    documents = [ids for ids in documents if len(ids) >= length]
    if (
        4 * sum(len(ids) // length for ids in documents) < samples
        or len(documents) == len(texts) == 1
    ):
        documents = [runner.encoder.document("\n\n".join(texts))]
        if len(documents[0]) <= samples * length:
            length = min(length, len(documents[0]))
            return torch.tensor(documents[0][: len(documents[0]) // length * length]).view(
                -1, length
            )
    rng = np.random.default_rng(seed)
    chosen = [documents[index] for index in rng.integers(len(documents), size=samples)]
    starts = [rng.integers(len(ids) - length + 1) for ids in chosen]
    return torch.tensor(
        [ids[start : start + length] for ids, start in zip(chosen, starts, strict=True)]
    )


class Stream:
    """The calibration's residual stream, moved through the model one block at a time."""

    def __init__(self, runner: Runner, tokens: Int[Tensor, "sample pos"]) -> None:
        self.net = net = runner.net
        if not runner.checks.replays():
            raise ValueError(
                f"The blocks of {net.name} cannot run one by one. Only magnitude pruning works."
            )
        batches = tokens.split(max(1, runner.budget // tokens.shape[1]))
        self.resid = [embed(net, batch) for batch in batches]
        self.blocks = {
            size: capture_shape(net, batch) if runner.checks.fast() else capture(net, batch)[0]
            for size, batch in {len(batch): batch for batch in batches}.items()
        }

    def statistics(self, layer: int, roles: Collection[str], *, full: bool) -> dict[str, Tensor]:
        """In float32, Σx² of these matrices' inputs; or, if `full`, the upper triangle of (2/N)·Σxxᵀ.

        The block runs only as far as the last of them.
        """
        totals: dict[str, Tensor] = {}
        waiting: set[str] = set()
        scale = 2 / sum(map(len, self.resid))

        def arrive(role: str, inputs: Tensor) -> None:
            inputs = inputs.float()
            if role not in totals:
                totals[role] = inputs.new_zeros([inputs.shape[1]] * (2 if full else 1))
            if full:
                add_outer_products(totals[role], inputs, scale)
            else:
                totals[role] += inputs.square().sum(0)
            waiting.remove(role)
            if not waiting:
                raise Stop

        with ExitStack() as stack:
            for role in roles:
                stack.enter_context(watching_input(self.net, (layer, role), partial(arrive, role)))
            for resid in self.resid:
                waiting.update(roles)
                with suppress(Stop):
                    self.blocks[len(resid)][layer](resid)
                if waiting:
                    raise ValueError(
                        f"The {min(waiting)} matrix of layer {layer} never runs, so it cannot be "
                        "pruned."
                    )
        return totals

    def advance(self, layer: int) -> None:
        for index, resid in enumerate(self.resid):
            self.resid[index] = self.blocks[len(resid)][layer](resid)
