"""Greater-than, after Hanna et al. (arXiv 2305.00586): a span of years must end after it starts.

gpt2 reads each year here as two tokens, such as " 17" and "32", so the prompts align token by
token. A tokenizer that splits numbers into digits cannot tell the answers apart by a first token.
"""

from __future__ import annotations

import random
from itertools import product

from lens_probes.data.example import Example

SIZE = 256
TEMPLATE = "The {event} lasted from the year {century}{start} to the year {century}"
EVENTS = """
    alliance blockade campaign dispute drought dynasty expedition famine feud journey marriage
    occupation plague reign revolt siege trial truce voyage war
"""
CENTURIES = range(12, 18)
STARTS = [year for year in range(11, 90) if year % 10]  # gpt2 splits some round years otherwise.
YEARS = [f"{year:02}" for year in range(100)]


def greater_than() -> list[Example]:
    """Every later year is an answer, and all others are wrong choices. `prob_diff` suits it.

    The corrupted prompt starts in the year 01. The span `start` is the start year's last two digits.
    """
    spans = list(product(EVENTS.split(), CENTURIES, STARTS))
    return [_example(*span) for span in random.Random("greater_than").sample(spans, SIZE)]


def _example(event: str, century: int, start: int) -> Example:
    words = {"event": event, "century": century}
    offset = len(TEMPLATE.partition("{start}")[0].format(**words))
    return Example(
        TEMPLATE.format(**words, start=start),
        answers=YEARS[start + 1 :],
        choices=YEARS,
        spans={"start": (offset, offset + 2)},
        meta={"template": TEMPLATE, "space": False},
        corrupted=TEMPLATE.format(**words, start="01"),
    )
