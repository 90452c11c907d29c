"""Prove that a write to a block's output, or to its attention's or MLP's, does what it says."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from lens_probes.engine.blocks import capture
from lens_probes.engine.edit_checks import N_TOKENS, Problems
from lens_probes.engine.plan import Edit, Frame, Plan, edited
from lens_probes.models.network import Network


def stream_problems(net: Network, tokens: Sequence[int], site: str) -> Problems:
    """One short pass serves all layers.

    Ones that are written at `"post"` must be the block's output. With zeros for both attention's
    and the MLP's output, the block must add nothing to its input.
    """
    fill = torch.ones_like if site == "post" else torch.zeros_like
    problems: Problems = {}
    outputs: dict[int, Tensor] = {}
    with ExitStack() as stack:
        for layer in range(net.n_layers):
            parts = [part for part in ("attn", "mlp") if net.has(layer, part) or part == site]
            sites = ["post"] if site == "post" else parts
            edits = tuple(Edit(layer, at, "trial", lambda values, _: fill(values)) for at in sites)
            try:
                stack.enter_context(edited(net, Plan(edits), Frame.empty))
            except ValueError as error:
                problems[layer] = str(error).rstrip(".")
            stack.enter_context(net.watching(layer, "post", partial(outputs.__setitem__, layer)))
        inputs = capture(net, torch.tensor([tokens[:N_TOKENS]]), keep_inputs=True).inputs

    for layer, output in outputs.items():
        if site == "post":
            is_right, problem = (
                bool((output == 1).all()),
                "what is written there is not the block's output",
            )
        else:
            is_right = torch.allclose(output, inputs[layer].to(output), atol=1e-6)
            problem = "the block does more than add its attention's and its MLP's output"
        if not is_right:
            problems.setdefault(layer, problem)
    return problems
