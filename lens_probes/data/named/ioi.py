"""Indirect object identification, after Wang et al. (arXiv 2211.00593), in our own wording.

Every name, place and object is one gpt2 token, so that on gpt2 the examples of a template align
token by token.
"""

from __future__ import annotations

import random
from dataclasses import replace

from lens_probes.data.example import Example

SIZE = 512

TEMPLATES = (
    "When {first} and {second} got to the {place}, {giver} gave a {thing} to",
    "After {first} and {second} left the {place}, {giver} handed a {thing} to",
    "While {first} and {second} were waiting at the {place}, {giver} passed a {thing} to",
    "Yesterday {first} and {second} walked to the {place}, and {giver} gave a {thing} to",
    "As {first} and {second} were leaving the {place}, {giver} offered a {thing} to",
    "Once {first} and {second} had reached the {place}, {giver} handed the {thing} to",
    "Later, {first} and {second} stopped at the {place}. {giver} gave the {thing} to",
    "Before {first} and {second} drove to the {place}, {giver} gave a {thing} to",
    "On Monday, {first} and {second} met at the {place}, where {giver} gave a {thing} to",
    "When {first} and {second} saw a {thing} at the {place}, {giver} wanted to give it to",
    "That day, {first} and {second} visited the {place}. {giver} brought a {thing} to",
    "After {first} and {second} spent an hour at the {place}, {giver} passed the {thing} to",
    "While {first} and {second} sat outside the {place}, {giver} showed a {thing} to",
    "Last week {first} and {second} bought a {thing} near the {place}. {giver} gave it to",
    "Because {first} and {second} were bored at the {place}, {giver} tossed a {thing} to",
    "In the end, {first} and {second} returned to the {place}, and {giver} handed a {thing} to",
)
NAMES = """
    Aaron Adam Alex Alice Amanda Amy Andrew Anna Ben Brian Charles Chris Daniel David Emily Emma
    Eric Frank George Hannah Helen Henry Jack James Jane Jason Jennifer Jessica John Julia Karen
    Kate Kevin Laura Linda Lisa Lucy Mark Martin Mary Michael Michelle Nancy Paul Peter Rachel
    Rebecca Richard Robert Ryan Sam Sarah Scott Simon Steve Susan Thomas Tom
"""
PLACES = "bank beach cafe farm garden hotel library market museum office park school station store"
THINGS = "bag ball basket book bottle box camera coin drink hat key letter ring sandwich ticket"


def ioi() -> list[Example]:
    """Two names, one of them repeated as the giver; the other is the answer.

    Each row's corrupted prompt is that row of `ioi_abc`.
    """
    return [
        replace(_example(row, repeat=True), corrupted=_example(row, repeat=False).prompt)
        for row in range(SIZE)
    ]


def ioi_abc() -> list[Example]:
    """The rows of `ioi` with three unrelated names: a reference in which no name repeats.

    The answer is the name in the indirect object's slot, which nothing singles out.
    """
    return [_example(row, repeat=False) for row in range(SIZE)]


def _example(row: int, *, repeat: bool) -> Example:
    rng = random.Random(f"ioi {row}")
    place, thing = rng.choice(PLACES.split()), rng.choice(THINGS.split())
    names = rng.sample(NAMES.split(), 5)
    # The paper's names: the indirect object, and the subject's first and second mention.
    io, s1, s2 = (names[0], names[1], names[1]) if repeat else names[2:]
    # Rows alternate ABBA and BABA, and each pair moves on to the next template.
    passes, index = divmod(row // 2, len(TEMPLATES))
    order, first, second = ("BABA", s1, io) if row % 2 else ("ABBA", io, s1)
    template = TEMPLATES[index]
    words = {"first": first, "second": second, "giver": s2, "place": place, "thing": thing}

    def locate(slot: str) -> tuple[int, int]:
        start = len(template.partition(f"{{{slot}}}")[0].format(**words))
        return start, start + len(words[slot])

    io_slot, s1_slot = ("second", "first") if row % 2 else ("first", "second")
    return Example(
        template.format(**words),
        answers=(io,),
        choices=(s1, io) if (passes + index) % 2 else (io, s1),
        spans={"io": locate(io_slot), "s1": locate(s1_slot), "s2": locate("giver")},
        meta={"template": template, "order": order},
    )
