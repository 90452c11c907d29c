"""Zero-shot scores by lm-eval's rules, and perplexity."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from lens_probes.arguments import at_least
from lens_probes.data.example import Example, Task
from lens_probes.data.tasks import as_tasks
from lens_probes.data.text import as_texts
from lens_probes.data.tokens import Item, labelled
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Arrays, Condition, Runner, RunOptions
from lens_probes.engine.scoring import score
from lens_probes.interventions.conditions import InterventionLike, Interventions, as_conditions
from lens_probes.jobs.pieces import compute
from lens_probes.models.network import Model
from lens_probes.readouts.record import example_index, long_form, record
from lens_probes.results.intervals import Z, wilson
from lens_probes.results.result import Result


def evaluate(
    model: Model,
    tasks: Any,
    interventions: Interventions = None,
    *,
    limit: int | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Score tasks zero-shot, as lm-eval does.

    A choice's score is the summed log-probability of its tokens. `acc` counts the examples whose
    best choice is an accepted answer; `acc_norm` first divides each score by the choice's length in
    characters. An example without choices (LAMBADA) is right if every token of an accepted answer
    is the top one. A prompt that exceeds the context loses its start, and is counted in a warning.

    Rows: `condition, task, example, correct, correct_norm, loglikelihoods, truncated`.
    With several tasks the summary adds their unweighted mean, as the task `"average"`.

    Args:
        tasks: One task or several: names, files or examples.
        limit: Use the first examples of each.
    """
    conditions = as_conditions(interventions)
    loaded = as_tasks(tasks, limit=limit, names_only=True)
    runner = Runner(model, "hugging_face", **options)
    rows = score_tasks(runner, loaded, conditions)
    return record(
        "evaluate",
        rows,
        runner,
        loaded,
        conditions,
        {},
        tables={"chance": chance(loaded)},
        doubts=score_doubts(rows, loaded),
    )


def perplexity(
    model: Model,
    text: Any,
    interventions: Interventions = None,
    *,
    window: int | None = None,
    max_windows: int | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Perplexity per token, by the protocol of the pruning papers.

    The texts are joined with a blank line, tokenised once and cut into windows that do not
    overlap; the remainder is dropped. Every token but a window's first is predicted, and windows
    get no BOS of their own. Rows: `condition, task, example` (the window), `n_tokens, loss`.

    Args:
        text: `"wikitext2"`, `"c4"`, a file, or a list of texts.
        window: Tokens in a window. The model's context, up to 4,096, unless given.
        max_windows: Use only the first windows.
    """
    conditions = as_conditions(interventions)
    runner = Runner(model, "hugging_face", **options)
    task, items, protocol = text_windows(runner, text, window, max_windows)
    rows = score_windows(runner, task, items, conditions)
    return record("perplexity", rows, runner, [task], conditions, protocol)


def harness_model(
    model: Model, intervention: InterventionLike | None = None, **options: Unpack[RunOptions]
) -> Any:
    """The model under an intervention, for `lm_eval.simple_evaluate`. Needs the extra `lm-eval`.

    It serves log-likelihood, rolling log-likelihood and generation requests.
    """
    try:
        from lens_probes.readouts.harness import HarnessModel
    except ImportError as error:
        raise ImportError(
            "This needs lm-eval: install lens_probes with its extra [lm-eval]."
        ) from error
    return HarnessModel(model, intervention, **options)


def likelihoods(runner: Runner, items: Sequence[Item], plans: Sequence[Plan]) -> Arrays:
    arrays = runner.measure(items, plans, lambda state: score(state.batch, state.logits))
    return {name: values[..., 0] for name, values in arrays.items()}


def scorable(tasks: Sequence[Task]) -> None:
    for example, label in labelled(tasks):
        if not example.answers:
            raise ValueError(f"There is no answer to score in {label}. Give it answers=[...].")


def score_tasks(
    runner: Runner, tasks: Sequence[Task], conditions: Mapping[str, Condition]
) -> pd.DataFrame:
    scorable(tasks)
    examples = [example for task in tasks for example in task]
    options = [
        runner.encoder.answers(e, e.choices or e.answers, label) for e, label in labelled(tasks)
    ]
    items = [item.truncated(runner.net.n_ctx) for own in options for item in own]
    arrays = compute(runner, likelihoods, items, list(conditions.values()))
    ends = np.cumsum([len(own) for own in options])[:-1]
    scores, ranks = (np.split(arrays[name], ends, axis=1) for name in ("log_prob", "rank"))
    verdicts = np.array([_judge(*parts) for parts in zip(examples, scores, ranks, strict=True)])
    rows = long_form(
        [{"condition": list(conditions)}, example_index(tasks)],
        correct=verdicts[:, 0].T,
        correct_norm=verdicts[:, 1].T,
    )
    rows["loglikelihoods"] = [
        own[condition].tolist() for condition in range(len(conditions)) for own in scores
    ]
    rows["truncated"] = [
        any(len(item.ids) > runner.net.n_ctx for item in own) for own in options
    ] * len(conditions)
    return rows


def chance(tasks: Sequence[Task]) -> pd.DataFrame:
    """The accuracy of guessing."""
    levels = [np.mean([1 / len(e.choices) if e.choices else 0.0 for e in task]) for task in tasks]
    return pd.DataFrame({"task": [task.name for task in tasks], "chance": levels})


def score_doubts(rows: pd.DataFrame, tasks: Sequence[Task]) -> list[str]:
    clean = rows[rows["condition"] == "clean"]
    table = clean.groupby("task", sort=False)["correct"].agg(["mean", "size", "sem"])
    guessing = chance(tasks)["chance"].to_numpy()
    lost = table.index[wilson(table["mean"], table["size"])[0] <= guessing]
    doubts = []
    if len(lost):
        overall = (
            table["mean"].mean() - Z * np.sqrt((table["sem"] ** 2).sum()) / len(table)
            <= guessing.mean()
        )
        average = ", nor on the average of the tasks" if overall and len(table) > 1 else ""
        doubts.append(
            f"The intact model is not clearly above chance on {', '.join(lost)}{average}, so "
            "damage cannot show there. Use more examples, or tasks that it can do, such as "
            "arc_easy, piqa or lambada_openai."
        )
    if cut := int(clean["truncated"].sum()):
        doubts.append(
            f"{cut} of {len(clean)} examples exceed the model's context and were truncated from "
            "the left."
        )
    return doubts


def text_windows(
    runner: Runner, text: Any, window: int | None, max_windows: int | None
) -> tuple[Task, list[Item], dict[str, Any]]:
    """The text as a task of one example, its windows, and the protocol for the record."""
    at_least(2, window=window)
    at_least(1, max_windows=max_windows)
    if window is not None and window > runner.net.n_ctx:
        raise ValueError(f"window={window} exceeds the model's context of {runner.net.n_ctx}.")
    joined = "\n\n".join(as_texts(text, "perplexity"))
    ids = runner.encoder.document(joined)
    size = window or max(2, min(runner.net.n_ctx, 4096, len(ids)))
    if len(ids) < size:
        raise ValueError(f"The text has {len(ids)} tokens, fewer than one window of {size}.")
    starts = range(0, len(ids) - size + 1, size)[:max_windows]
    items = [
        Item(
            tuple(ids[i : i + size - 1]),
            size - 1,
            tuple(range(size - 1)),
            tuple(ids[i + 1 : i + size]),
            label=f"window {i // size}",
        )
        for i in starts
    ]
    protocol = {
        "unit": "token",
        "window": size,
        "stride": size,
        "joined_with": "\n\n",
        "tail": "dropped",
    }
    protocol |= {"tokens": len(ids), "tokens_scored": len(items) * (size - 1)}
    return (
        Task(Path(text).stem if isinstance(text, str | Path) else "text", [Example(joined)]),
        items,
        protocol,
    )


def score_windows(
    runner: Runner, task: Task, items: Sequence[Item], conditions: Mapping[str, Condition]
) -> pd.DataFrame:
    log_prob = compute(runner, likelihoods, items, list(conditions.values()))["log_prob"]
    count = len(items[0].targets)
    axes = [
        {"condition": list(conditions)},
        {"task": task.name, "example": range(len(items)), "n_tokens": count},
    ]
    return long_form(axes, loss=-log_prob / count)


def _judge(
    example: Example, scores: np.ndarray, ranks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`acc` and `acc_norm` for each condition."""
    if not example.choices:
        greedy = (ranks == 1).any(1)
        return greedy, greedy
    verbatim = example.meta.get("verbatim")
    lengths = np.array(
        [len(choice if verbatim else choice.strip(" ")) for choice in example.choices]
    )
    if "continuation" in example.meta:  # All choices score the same text.
        lengths[:] = 1
    answers = [answer.strip() for answer in example.answers]
    accepted = [i for i, choice in enumerate(example.choices) if choice.strip() in answers]
    accepted = [example.gold] if "gold" in example.meta else accepted
    return np.isin(scores.argmax(1), accepted), np.isin(
        (scores / lengths.clip(min=1)).argmax(1), accepted
    )
