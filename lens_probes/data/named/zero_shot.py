"""Rows of the standard zero-shot tasks as examples, with lm-evaluation-harness's prompts."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lens_probes.data.example import Example

Row = Mapping[str, Any]


def boolq(row: Row) -> Example:
    """SuperGLUE's copy has an integer `label`, Google's a Boolean `answer`."""
    prompt = f"{row['passage']}\nQuestion: {row['question']}?\nAnswer:"
    return _choose(prompt, ("no", "yes"), row["label" if "label" in row else "answer"])


def rte(row: Row) -> Example:
    prompt = f"{row['sentence1']}\nQuestion: {row['sentence2']} True or False?\nAnswer:"
    return _choose(prompt, ("True", "False"), row["label"])


def winogrande(row: Row) -> Example:
    """The options fill the blank, and the text after the blank is what is scored."""
    before, after = row["sentence"].split("_", 1)
    options = (row["option1"], row["option2"])
    return _choose(before, options, int(row["answer"] or 0) - 1, continuation=after.strip())


def arc(row: Row) -> Example:
    return _choose_by_key(f"Question: {row['question']}\nAnswer:", row)


def openbookqa(row: Row) -> Example:
    return _choose_by_key(row["question_stem"], row)


def piqa(row: Row) -> Example:
    return _choose(f"Question: {row['goal']}\nAnswer:", (row["sol1"], row["sol2"]), row["label"])


def hellaswag(row: Row) -> Example:
    prompt = f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}"
    return _choose(_untag(prompt), [_untag(ending) for ending in row["endings"]], row["label"])


def lambada(row: Row) -> Example:
    context, _, word = row["text"].rpartition(" ")
    return Example(context, answers=(word,), meta={"verbatim": True})


def _choose(prompt: str, choices: Sequence[str], label: Any, **meta: str) -> Example:
    """A multiple-choice example whose gold answer is `choices[label]`."""
    gold = -1 if label in ("", None) else int(label)
    if not 0 <= gold < len(choices):
        raise ValueError("It has no public label. Test splits often have none: use 'validation'.")
    return Example(prompt, (choices[gold],), choices, meta={"verbatim": True, "gold": gold, **meta})


def _choose_by_key(prompt: str, row: Row) -> Example:
    choices = row["choices"]
    return _choose(prompt, choices["text"], choices["label"].index(row["answerKey"].strip()))


def _untag(text: str) -> str:
    """Remove WikiHow's `[header]`-style tags. Double spaces shrink once, as in the harness."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
