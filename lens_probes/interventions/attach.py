"""Use an intervention in your own TransformerLens code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lens_probes.data.tasks import as_tasks
from lens_probes.data.tokens import Encoder
from lens_probes.engine.plan import Plan, edit_hooks, edited
from lens_probes.engine.runner import Runner
from lens_probes.interventions.conditions import InterventionLike, as_condition
from lens_probes.interventions.tracker import Tracker
from lens_probes.models.attention import SIDE_DOORS
from lens_probes.models.network import Hook, Model
from lens_probes.models.weights import swapped


def hooks(
    model: Model, intervention: InterventionLike, *, examples: Any = None, bos: bool | None = None
) -> list[Hook]:
    """Plain `(hook_name, fn)` pairs for `model.run_with_hooks` or `model.hooks`.

    Pruned weights, knockout on a model that ignores score hooks, and edits at positions during a
    HookedTransformer's `generate` need `apply`.
    The arguments are those of `apply`.
    """
    runner, plan, tracker = _prepare(model, intervention, examples, bos)
    if plan.weights or any(edit.site in SIDE_DOORS for edit in plan.edits):
        raise ValueError(
            "Hooks cannot express this intervention on this model. Use lens_probes.apply."
        )
    watchers = tracker.hooks() if plan.markers else []
    return [*edit_hooks(runner.net, plan.edits, lambda: tracker.frame), *watchers, *plan.hooks]


@contextmanager
def apply(
    model: Model, intervention: InterventionLike, *, examples: Any = None, bos: bool | None = None
) -> Iterator[Model]:
    """Keep an intervention in force for your own passes, `generate` and `run_with_cache`.

    ```python
    with lp.apply(model, lp.scale_heads("9.9")):
        logits = model("When John and Mary went to the shops, John gave the bag to")
    ```

    Positions are found in the tokens that you pass, on either padding side, and stay absolute
    while a cached `generate` runs. The model is left as found, also after an exception.

    Args:
        examples: The prompts that you will run. They resolve named spans, and say where a prompt
            ends and its answer begins. Without them each pass's whole input is the prompt.
        bos: Whether reference prompts get a BOS token. TransformerLens's setting unless given.
    """
    runner, plan, tracker = _prepare(model, intervention, examples, bos)
    with (
        swapped(runner.net, plan.weights, park=True),
        edited(runner.net, plan, lambda: tracker.frame),
        tracker.watching() if plan.markers else nullcontext(),
    ):
        yield model


def _prepare(
    model: Model, intervention: InterventionLike, examples: Any, bos: bool | None
) -> tuple[Runner, Plan, Tracker]:
    condition = as_condition(intervention)
    if examples is None and any(part.needs_examples for part in condition):
        raise ValueError("This intervention depends on each example, so pass examples=.")
    runner = Runner(model, bos=bos)
    tasks = [] if examples is None else as_tasks(examples)
    items = [
        item for own in (True, False) for item in Encoder(model.tokenizer, bos=own).prompts(tasks)
    ]
    (plan,) = runner.plans([condition])
    return runner, plan, Tracker(runner, plan, items)
