"""Generate tokens for many prompts."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lens_probes.data.tokens import Item
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Runner, require_finite
from lens_probes.engine.steps import cached_steps, uncached_steps
from lens_probes.models.vocabulary import end_tokens
from lens_probes.models.weights import swapped


def decode(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    max_new_tokens: int,
    stop: Sequence[str] = (),
    temperature: float = 0.0,
    seed: int = 0,
    ends: bool = True,
) -> Arrays:
    """`tokens` (-1 past the end) and their `log_probs`, as `[condition, item, step]`.

    A sequence ends before an end-of-text token (unless `ends` is off), or with the token that
    completes a `stop` string. Sampling draws from a stream that depends on the seed and the prompt
    alone, so batching and order change nothing and all conditions share their random numbers.
    """
    net = runner.net
    share, pad, whole = runner.route(plans)
    use_cache = runner.fast and pad and not whole and runner.checks.caches()
    final = end_tokens(net) if ends else frozenset()

    def work(some: list[Item], plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.full((len(some), max_new_tokens), -1)
        log_probs = np.zeros(tokens.shape, np.float32)
        draws = np.stack(
            [np.random.default_rng([seed, i.draw, *i.ids]).random(max_new_tokens) for i in some]
        )
        steps = (
            cached_steps(net, some, plan, share=share)
            if use_cache
            else uncached_steps(net, some, plan, whole=whole)
        )
        alive = list(range(len(some)))
        with closing(steps):
            logits = next(steps)
            for step in range(max_new_tokens):
                require_finite(logits.amax(-1), [some[index] for index in alive])
                chosen = _choose(logits, temperature, draws[alive, step])
                log_probs[alive, step] = (
                    logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0].cpu()
                )
                going = {}
                for row, (index, token) in enumerate(zip(alive, chosen.tolist(), strict=True)):
                    if token in final:
                        continue
                    tokens[index, step] = token
                    text = runner.encoder.decode(tokens[index, : step + 1].tolist()) if stop else ""
                    if not any(mark in text for mark in stop):
                        going[row] = token
                if not going or step == max_new_tokens - 1:
                    break
                alive, logits = [alive[row] for row in going], steps.send(going)
        return tokens, log_probs

    shape = (len(plans), len(items), max_new_tokens)
    arrays: Arrays = {"tokens": np.empty(shape, np.int64), "log_probs": np.empty(shape, np.float32)}
    with runner.progress(len(plans) * len(items), "generating") as bar:
        for condition, plan in enumerate(plans):
            with swapped(net, plan.weights, park=True):
                batches = runner.batches(
                    items,
                    partial(work, plan=plan),
                    share=share and use_cache,
                    pad=pad,
                    grow=max_new_tokens,
                )
                for indices, (tokens, log_probs) in batches:
                    arrays["tokens"][condition, indices] = tokens
                    arrays["log_probs"][condition, indices] = log_probs
                    bar.update(len(indices))
    return arrays


def _choose(
    logits: Float[Tensor, "row vocab"], temperature: float, draws: np.ndarray
) -> Int[Tensor, "row"]:
    if temperature == 0:
        return logits.argmax(-1)
    cumulative = (logits / temperature).softmax(-1).cpu().double().cumsum(-1)
    points = torch.from_numpy(draws)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].to(logits.device)
