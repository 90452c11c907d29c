"""Which tokens of each question are its key, and a strip that shows them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lens_probes.data.example import Example, Task
from lens_probes.data.keywords import key_spans
from lens_probes.data.tokens import Item
from lens_probes.engine.runner import Runner
from lens_probes.readouts.answers import matches
from lens_probes.readouts.record import name_of


def marked(task: Task, key: Any) -> tuple[Task, np.ndarray]:
    """The examples that have key words, with the spans "key" and "question"; and their indices."""

    def span_of(example: Example) -> Any:
        if callable(key):
            return key(example.text)
        if key == "key":
            return (
                example.spans.get("key") or example.spans.get("subject") or key_spans(example.text)
            )
        return example.spans.get(key)

    spans = {index: span for index, example in enumerate(task) if (span := span_of(example))}
    if not spans:
        raise ValueError(f"No question of {task.name} has key tokens under key={name_of(key)!r}.")
    examples = (
        replace(task[i], spans={"key": span, "question": (0, len(task[i].text))})
        for i, span in spans.items()
    )
    return Task(task.name, examples), np.array(list(spans))


def repeats_key(example: Example, answer: str) -> bool:
    """Whether the answer restates the longest stretch of key words."""
    words = max((example.text[start:end] for start, end in example.ranges("key")), key=len)
    return matches(Example(example.text, [words]), answer)


def strips(runner: Runner, items: Sequence[Item], table: pd.DataFrame) -> pd.DataFrame:
    """The first questions and their answers token by token, with what was marked."""
    records = [
        (
            example,
            runner.encoder.decode([item.ids[p]]),
            "answer"
            if p >= item.n_prompt
            else next((r for r in ("key", "random") if p in item.spans[r]), ""),
        )
        for item, example in zip(items, table["example"], strict=False)
        for p in range(item.spans["question"][0], len(item.ids))
    ]
    return pd.DataFrame(records, columns=["example", "token", "role"])
