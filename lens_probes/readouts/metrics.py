"""The one family of metrics that sweeps, searches, `measure` and the lens share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lens_probes.data.example import Example
from lens_probes.data.items import Item
from lens_probes.engine.batches import Batch
from lens_probes.engine.passes import Pass
from lens_probes.engine.plan import Plan
from lens_probes.engine.progress import step_name
from lens_probes.engine.runner import Arrays, Runner, require_finite
from lens_probes.engine.scoring import divergence, per_item
from lens_probes.readouts.record import name_of

LogProbs = Float[Tensor, "batch vocab"]
CustomMetric = Callable[[LogProbs, LogProbs, list[Example]], Float[Tensor, "batch"]]
Metric = Literal["kl", "entropy", "angle", "logit_diff", "prob_diff", "prob", "loss"] | CustomMetric

OF_OUTPUTS = ("kl", "entropy")  # These read the whole distribution at the last prompt token.
OF_ANSWERS = ("logit_diff", "prob_diff", "prob", "loss")


def entropy(log_probs: LogProbs) -> Float[Tensor, "batch"]:
    """In nats."""
    return -(log_probs.exp() * log_probs).sum(-1)


def of_outputs(
    metric: Any, clean: LogProbs, edited: LogProbs, items: Sequence[Item]
) -> Float[Tensor, "batch"]:
    """A metric of `OF_OUTPUTS`, or the user's own function, with a row for each item."""
    if not callable(metric):
        return divergence(clean, edited) if metric == "kl" else entropy(edited)
    values = torch.as_tensor(metric(clean, edited, [item.example for item in items]))
    if values.shape != (len(items),):
        raise ValueError(
            f"A metric returns one value per example: shape [{len(items)}], not "
            f"{list(values.shape)}."
        )
    values = values.cpu().double()
    if not values.isfinite().all():
        raise FloatingPointError(f"The metric {name_of(metric)} returned NaN or infinity.")
    return values


@step_name("Measuring")
def output_values(
    runner: Runner, items: Sequence[Item], plans: Sequence[Plan], *, metric: Any
) -> Arrays:
    """The `value` of `of_outputs` at the model's output."""

    def read(this_pass: Pass) -> dict[str, Tensor]:
        clean, edited = this_pass.clean.log_probs, this_pass.log_probs
        if not callable(metric):  # A row that several items read is computed once.
            return {"value": this_pass.per_read(of_outputs(metric, clean, edited, ()))}
        clean, edited = this_pass.per_read(clean), this_pass.per_read(edited)
        return {"value": of_outputs(metric, clean, edited, this_pass.batch.items)}

    return runner.measure(items, plans, read)


def contrasts(plus: Sequence[Item], minus: Sequence[Item]) -> list[Item]:
    """Items that score one token each, joined wherever they feed the same tokens.

    A joined item has a target for each, with the weight 1 for `plus` and -1 for `minus`.
    """
    alike: dict[tuple[int, ...], list[tuple[Item, int]]] = {}
    for items, weight in ((plus, 1), (minus, -1)):
        for item in dict.fromkeys(items):
            alike.setdefault(item.ids, []).append((item, weight))
    return [
        replace(
            members[0][0],
            reads=tuple(item.reads[0] for item, _ in members),
            targets=tuple(item.targets[0] for item, _ in members),
            weights=tuple(weight for _, weight in members),
        )
        for members in alike.values()
    ]


def weighted_targets(batch: Batch) -> tuple[Int[Tensor, "read"], Int[Tensor, "read"]]:
    """The target of each read of some `contrasts`, and its weight."""
    targets = torch.tensor([token for item in batch.items for token in item.targets])
    return targets, torch.tensor([weight for item in batch.items for weight in item.weights])


@step_name("Measuring")
def contrast_values(
    runner: Runner, items: Sequence[Item], plans: Sequence[Plan], *, of: Literal["logits", "probs"]
) -> Arrays:
    """Each item's `value`: the weighted sum of its targets' logits or probabilities."""
    # A difference of logits needs only their own rows of the output head.
    is_narrow = (
        of == "logits" and not runner.route(plans).own_head and runner.checks.unembeds_some()
    )
    targets_of = lru_cache(maxsize=1)(weighted_targets)

    def read(this_pass: Pass) -> dict[str, Tensor]:
        batch = this_pass.batch
        targets, weights = targets_of(batch)
        if is_narrow:
            tokens, columns = targets.unique(return_inverse=True)
            scores = runner.net.unembed_some(this_pass.final, tokens)[batch.read_row, columns]
        else:
            scores = this_pass.log_probs[batch.read_row, targets]
        scores = scores.cpu().double()
        terms = weights * (scores.exp() if of == "probs" else scores)
        values = per_item(batch, terms[:, None], "sum")[:, 0]
        require_finite(values, batch.items)
        return {"value": values}

    return runner.measure(items, plans, read)
