"""Countries and their capitals, as sentences to complete and as questions.

`capitals.tsv` alternates well-known and obscure countries; `|` separates aliases. It leaves out
capitals that are disputed, shared or being moved, and city states and the like (Monaco, Kuwait),
where the prompt would hold the answer.
"""

from __future__ import annotations

import random
from importlib.resources import files
from typing import NamedTuple

from lens_probes.data.example import Example


class _Fact(NamedTuple):
    """`phrase` is the country as a sentence names it ("the Netherlands"). The lists hold aliases."""

    phrase: str
    countries: list[str]
    capitals: list[str]


def capitals() -> list[Example]:
    """`The capital of France is`, with three other capitals as wrong choices."""
    facts = _facts()
    examples = []
    for row, fact in enumerate(facts):
        country = fact.countries[0]
        others = [other.capitals[0] for other in facts if other is not fact]
        choices = random.Random(f"capitals {row}").sample(others, 3)
        # The gold answer takes each place equally often, in well-known and obscure rows alike.
        choices.insert((row + row // 4) % 4, fact.capitals[0])
        prompt = f"The capital of {fact.phrase} is"
        spans = {"subject": country, "relation": "capital"}
        examples.append(Example(prompt, fact.capitals, choices, spans, {"group": country}))
    return examples


def capital_questions() -> list[Example]:
    """Each fact asked both ways: for the capital, then for the country."""
    examples = []
    for fact in _facts():
        country, capital = fact.countries[0], fact.capitals[0]
        forward = f"What is the capital of {fact.phrase}?"
        reverse = f"{capital} is the capital of which country?"
        examples += [
            _question(forward, fact.capitals, country, "capital", country),
            _question(reverse, fact.countries, capital, "capital of", country),
        ]
    return examples


def _question(text: str, answers: list[str], subject: str, relation: str, group: str) -> Example:
    marked = Example(text, spans={"subject": subject, "relation": "capital"})
    spans = {name: marked.ranges(name) for name in marked.spans}
    spans["key"] = sorted(spans["subject"] + spans["relation"])
    return Example(
        text,
        answers,
        spans=spans,
        meta={"group": group, "relation": relation, "bare_question": True},
    )


def _facts() -> list[_Fact]:
    table = files("lens_probes.data.named").joinpath("capitals.tsv").read_text(encoding="utf-8")
    rows = [line.split("\t") for line in table.splitlines()[1:]]
    return [
        _Fact(country.split("|")[0], country.removeprefix("the ").split("|"), capital.split("|"))
        for country, capital in rows
    ]
