"""The paper's controls. Their details are our reconstruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lens_probes.data.tokens import Item
from lens_probes.engine.batches import Batch
from lens_probes.engine.gradients import traced
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Runner, require_finite
from lens_probes.interventions.knockout import knockout


def with_random_span(item: Item, seed: int) -> Item:
    """Mark as many other tokens of the question as it has key tokens, or all if there are fewer."""
    others = [position for position in item.spans["question"] if position not in item.spans["key"]]
    rng = np.random.default_rng([seed, *item.prompt])
    chosen = rng.permutation(others)[: len(item.spans["key"])]
    return replace(item, spans={**item.spans, "random": tuple(sorted(map(int, chosen)))})


def answer_only(item: Item, bos: int) -> Item:
    """The answer after BOS alone. At position 0 it would be the attention sink, unlike any answer."""
    return Item.of((bos, *item.ids[item.n_prompt :]), item.label)


def patched(item: Item, donors: Sequence[Item], seed: int) -> Item | None:
    """The same answer to a question with another sample's key tokens; None if all have the same."""

    def runs(own: Item) -> list[list[int]]:
        grouped = groupby(enumerate(own.spans["key"]), lambda pair: pair[1] - pair[0])
        return [[position for _, position in run] for _, run in grouped]

    def words(own: Item) -> list[list[int]]:
        return [[own.ids[position] for position in run] for run in runs(own)]

    order = np.random.default_rng([seed, *item.prompt]).permutation(len(donors))
    new = next((found for index in order if (found := words(donors[index])) != words(item)), None)
    if new is None:
        return None
    places = runs(item)
    new[len(places) - 1 :] = [[token for run in new[len(places) - 1 :] for token in run]]
    ids = list(item.ids)
    for index, run in reversed(list(enumerate(places))):
        ids[run[0] : run[-1] + 1] = new[index] if index < len(new) else []
    return Item.of(ids, item.label)


def passes(
    runner: Runner,
    items: list[Item],
    labels: np.ndarray,
    names: Sequence[str],
    when: Any,
    seed: int,
) -> dict[str, tuple[np.ndarray, list[Item], Any]]:
    """For each control that has any samples: their indices, their items and the intervention."""
    donors = sorted(items, key=lambda item: item.ids)
    makers: dict[str, Callable[[Item, bool], Item | None]] = {
        "random": lambda item, wrong: item if item.spans["random"] else None,
        "answer_only": lambda item, wrong: answer_only(item, runner.encoder.start),
        "patching": lambda item, wrong: None if wrong else patched(item, donors, seed),
    }
    chosen = {}
    for name in (name for name in names if name in makers):
        made = enumerate(map(makers[name], items, labels))
        if own := {i: item for i, item in made if item is not None}:
            condition = (knockout("random", when=when),) if name == "random" else ()
            chosen[name] = np.array(list(own)), list(own.values()), condition
    return chosen


def saliency(
    runner: Runner,
    items: Sequence[Item],
    plans: Sequence[Plan],
    *,
    site: str,
    layer: int,
    probes: np.ndarray,
) -> Arrays:
    """Mean |A · ∂loss/∂A| from answer to key tokens, over the heads of all layers up to the probe's.

    The loss is the probe's cross-entropy. An item's `draw` is its fold, and its target its label.
    """
    net, layers = runner.net, range(layer + 1)

    def work(some: list[Item]) -> Tensor:
        batch = Batch(some, share=False)
        with traced(
            net, batch, plans[0], [*(("pattern", i) for i in layers), (site, layer)]
        ) as trace:
            activations = trace.read(site, layer).cpu().double()
            probe = torch.from_numpy(probes[[item.draw for item in some]])
            labels = torch.tensor([float(item.targets[0]) for item in some], dtype=torch.float64)
            logits = (activations * probe[:, :-1]).sum(-1) + probe[:, -1]
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, labels, reduction="sum"
            )
            gradients = trace.gradients(loss, "pattern", layers)
        flow = torch.stack(
            [
                (trace.values["pattern", i].detach() * g).float().abs().mean(1).cpu()
                for i, g in enumerate(gradients)
            ]
        ).mean(0)
        means = torch.stack(
            [
                own[item.n_prompt : len(item.ids), list(item.spans["key"])].mean()
                for own, item in zip(flow, some, strict=True)
            ]
        )
        require_finite(means, some)
        return means

    found = np.empty((1, len(items)), np.float32)
    with runner.progress(len(items), "saliency") as bar:
        for indices, means in runner.batches(
            items, work, share=False, pad=runner.route(plans)[1], budget=runner.budget // 4
        ):
            found[0, indices] = means.numpy()
            bar.update(len(indices))
    return {"saliency": found}
