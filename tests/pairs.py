"""Paired prompts that have as many tokens under the tiny models' tokenizer."""

from pathlib import Path

import lens_probes as lp

CITIES = ["Paris", "Lima", "Rome"]
_PAIRS = [
    ("John went to France and Mary went to", "John went to Peru and Mary went to"),
    ("Mary went to Peru and John went to", "Mary went to Italy and Mary went to"),
    ("John went to Italy and John went to", "John went to Spain and John went to"),
    ("John went to France and Mary went to", "John went to Spain and John went to"),
]


def pairs():
    """The first and the last share their prompt, but not their corrupted prompt."""
    return lp.Task(
        "pairs",
        (
            lp.Example(
                prompt,
                [CITIES[row % 3]],
                [CITIES[row % 3], CITIES[(row + 1) % 3]],
                {"place": prompt.split()[3]},
                corrupted=corrupted,
            )
            for row, (prompt, corrupted) in enumerate(_PAIRS)
        ),
    )


def tokens_of(model, task):
    """The prompts' tokens and the corrupted prompts', without BOS."""
    return [
        model.to_tokens(texts, prepend_bos=False)
        for texts in ([e.prompt for e in task], [e.corrupted for e in task])
    ]


def write_pairs(path):
    """The pairs as a CSV file, and after them one of unequal length."""
    lines = [f"{e.prompt},{e.corrupted},{','.join(e.choices)}" for e in pairs()]
    lines = ["prompt,corrupted,answer,wrong_answer", *lines, "John went to,John went,Lima,Rome"]
    Path(path).write_text("\n".join(lines))
