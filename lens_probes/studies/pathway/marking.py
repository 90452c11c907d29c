"""Which tokens of each question are its key, and a strip that shows them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lens_probes.data.example import Example, Span, Task, derived
from lens_probes.data.items import Item
from lens_probes.data.keywords import key_spans
from lens_probes.engine.runner import Runner
from lens_probes.readouts.answers import matches
from lens_probes.readouts.record import name_of


@dataclass(frozen=True)
class Marked:
    """The questions of a task that have key words.

    Attributes:
        task: Those questions, each with the spans "key" and "question".
        source_index: Their indices in the user's task.
        unmarked: The indices of the questions that have no key words.
    """

    task: Task
    source_index: np.ndarray
    unmarked: np.ndarray

    def renumber(self, tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
        """A study's tables with the user's indices, and with the unmarked questions as dropped."""
        renumbered = dict(tables)
        for name, table in tables.items():
            if "example" in table:
                renumbered[name] = table.assign(
                    example=self.source_index[table["example"].to_numpy(int)]
                )
        unmarked = {"task": self.task.name, "example": self.unmarked, "reason": "no key tokens"}
        renumbered["dropped"] = pd.concat([pd.DataFrame(unmarked), renumbered["dropped"]])
        return renumbered


def mark(task: Task, key: Any) -> Marked:
    """Find each question's key words. `key` is as in `pathways`."""
    spans = {index: span for index, example in enumerate(task) if (span := _key_span(example, key))}
    if not spans:
        raise ValueError(f"No question of {task.name} has key tokens under key={name_of(key)!r}.")
    examples = (
        replace(task[index], spans={"key": span, "question": (0, len(task[index].text))})
        for index, span in spans.items()
    )
    indices = np.array(list(spans))
    return Marked(
        derived(task, examples, list(spans)), indices, np.setdiff1d(range(len(task)), indices)
    )


def _key_span(example: Example, key: Any) -> Span | None:
    if callable(key):
        return key(example.text)
    if key == "key":
        return example.spans.get("key") or example.spans.get("subject") or key_spans(example.text)
    return example.spans.get(key)


def repeats_key(example: Example, answer: str) -> bool:
    """Whether the answer restates the longest stretch of key words."""
    words = max((example.text[start:end] for start, end in example.ranges("key")), key=len)
    return matches(Example(example.text, [words]), answer)


def strips(runner: Runner, items: Sequence[Item], table: pd.DataFrame) -> pd.DataFrame:
    """The first questions and their answers token by token, with what was marked."""
    tokens = [
        (example, runner.encoder.decode([item.ids[position]]), _role(item, position))
        for item, example in zip(items, table["example"], strict=False)
        for position in range(item.spans["question"][0], len(item.ids))
    ]
    return pd.DataFrame(tokens, columns=["example", "token", "role"])


def _role(item: Item, position: int) -> str:
    if position >= item.n_prompt:
        return "answer"
    return next((span for span in ("key", "random") if position in item.spans[span]), "")
