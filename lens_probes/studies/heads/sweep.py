"""Which heads matter, each by itself?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import pandas as pd

from lens_probes.arguments import at_least
from lens_probes.data.tasks import as_tasks
from lens_probes.engine.entry import uses_model
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.head import Head, Heads, as_heads
from lens_probes.interventions.heads import scale_heads
from lens_probes.models.network import Model
from lens_probes.readouts.candidates import Scoring
from lens_probes.readouts.record import record
from lens_probes.results import kinds
from lens_probes.results.result import Result
from lens_probes.studies.heads.effects import Ablation, Effects, Metric
from lens_probes.studies.heads.shortlist import shortlist


@uses_model
def sweep_heads(
    model: Model,
    examples: Any,
    *,
    ablate: Ablation = scale_heads,
    metric: Metric = "kl",
    scoring: Scoring = "first_token",
    screen: int | None = None,
    heads: Heads | None = None,
    rank: int = 1,
    **options: Unpack[RunOptions],
) -> Result:
    """Ablate every head alone, and measure the effect at the last prompt token.

    Rows: `condition, layer, head, estimated, task, example, value, clean`. The summary has a row
    per head: `value` is the metric under the ablation and `delta` its change. `.ranked()` and
    `.heads` sort by the size of that change.

    Args:
        ablate: A function from heads to an intervention, such as
            `partial(mean_heads, reference="ioi_abc")`.
        metric: `"kl"` is KL(clean ‖ ablated) in nats (Ships). `"angle"` is generalised Ships, in
            degrees, one value for the whole set. Neither needs answers. `"logit_diff"`, `"prob"`
            and `"loss"` concern the gold answer's first token. Or a function
            `fn(clean_log_probs, edited_log_probs, examples)` that returns a value per example.
        scoring: With `"whole_answer"`, those three metrics feed the answer and concern all of its
            tokens: `"prob"` is the product of their probabilities, `"loss"` the sum of their
            losses, and `"logit_diff"` the difference of two answers' log-probabilities.
        screen: Estimate all heads from one gradient pass, then measure only this many, the
            most promising. The others are marked `estimated`, and can be far off.
        heads: Sweep only these.
        rank: How many singular vectors the angle compares.

    >>> sweep = lp.sweep_heads(model, ["The capital of Peru is"], heads=["0.1", "2.3"])
    >>> sorted(map(str, sweep.heads))
    ['L0H1', 'L2H3']
    """
    at_least(1, screen=screen)
    tasks, runner = as_tasks(examples), Runner(model, **options)
    swept = runner.net.heads if heads is None else sorted(as_heads(heads))
    runner.net.check_heads(swept)
    effects = Effects(runner, tasks, metric, ablate, rank=rank, scoring=scoring)
    # The record shows one head's intervention, which stands for them all.
    conditions = {f"each head, as {swept[0]}": effects.condition(swept[:1])}
    settings = {"metric": effects.name, "scoring": scoring, "screen": screen, "rank": rank}
    rows = sweep_rows(effects, swept, screen)
    result = record("sweep", rows, runner, tasks, conditions, settings, doubts=effects.doubts())
    result.findings.extend(kinds.findings(result))
    return result


def sweep_rows(effects: Effects, heads: Sequence[Head], screen: int | None) -> pd.DataFrame:
    """A sweep's rows. With a screen, only the most promising heads are measured."""
    if screen is None or screen >= len(heads):
        rows = _measure_each(effects, heads)
    else:
        all_heads = effects.runner.net.heads  # An estimate's `group` is an index into these.
        estimates = effects.estimate()
        estimates = estimates[estimates["group"].isin([all_heads.index(head) for head in heads])]
        promising = shortlist(effects, estimates, screen, abs)
        others = estimates[~estimates["group"].isin(promising)]
        measured = _measure_each(effects, [all_heads[index] for index in promising])
        rows = pd.concat([_name_heads(others, all_heads, estimated=True), measured])
    return rows.sort_values(["layer", "head"], kind="stable", ignore_index=True)


def _measure_each(effects: Effects, heads: Sequence[Head]) -> pd.DataFrame:
    return _name_heads(effects.measure([[head] for head in heads]), heads, estimated=False)


def _name_heads(rows: pd.DataFrame, heads: Sequence[Head], *, estimated: bool) -> pd.DataFrame:
    """Replace the column `group`, an index into `heads`, with columns that name the head."""
    names = pd.DataFrame(heads).assign(estimated=estimated)
    names.insert(0, "condition", [str(head) for head in heads])
    names_by_row = names.iloc[rows["group"]].set_axis(rows.index)
    return pd.concat([names_by_row, rows.drop(columns="group")], axis=1)
