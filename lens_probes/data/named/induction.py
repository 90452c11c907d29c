"""Repeated random words: only copying from earlier in the prompt predicts the next one."""

from __future__ import annotations

import random

from lens_probes.data.example import Example

SIZE = 256
LENGTH = 16
REPEATED = 6

# Each is one gpt2 token, with or without a space before it.
WORDS = """
    air apple arm baby ball bank bear bed bird black blood blue board boat body bone book box boy
    brain bread brother brown business camp car card cat chair child church city class cloud coat
    cold color corn country cow day doctor dog door dream dress earth egg eye face family farm
    father field film fire fish floor food foot forest friend fruit game girl glass gold grass
    green hair hand hat head heart hill home horse house ice iron key king land law leaf
    letter light map market money moon morning mother mouse music night oil paper party pen
    picture plane plant rain red ring river road rock room school sea ship shop sky
    song star stone storm street sun table team tower town train tree wall water wheel white
    window wolf wood world yellow
"""


def induction() -> list[Example]:
    """Sixteen different words, then the first six again; the seventh is the answer.

    The wrong choices are later words of the same sequence. The span `match` is the first
    occurrence of the last word, and `source` is the answer after it.
    """
    return [_example(row) for row in range(SIZE)]


def _example(row: int) -> Example:
    rng = random.Random(f"induction {row}")
    words = rng.sample(WORDS.split(), LENGTH)
    choices = rng.sample(words[REPEATED + 1 :], 3)
    choices.insert(row % 4, words[REPEATED])
    end = len(" ".join(words[:REPEATED]))
    return Example(
        " ".join(words + words[:REPEATED]),
        answers=(words[REPEATED],),
        choices=choices,
        spans={
            "match": (end - len(words[REPEATED - 1]), end),
            "source": (end + 1, end + 1 + len(words[REPEATED])),
        },
        meta={"template": "induction"},
    )
