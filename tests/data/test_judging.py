import json
from pathlib import Path

import pytest

from lens_probes.data.example import Example
from lens_probes.data.tokens import Encoder
from lens_probes.readouts.answers import abstains, after_thinking, answer_span, answer_text, matches
from tests import tiny

THINKING = json.loads((Path(__file__).parents[1] / "cases" / "thinking.json").read_text())


@pytest.mark.parametrize(
    "answer, right, wrong",
    [
        ("1918.0", ["1918", "In 1918.", "1918.00", "1,918"], ["1918.5", "19180", "-1918"]),
        ("14", ["14.0 pears"], ["14.05", "140", "1.4", "14.0.1"]),
        ("0.5", [".5", "0.50"], ["5", "0.05"]),
        ("2.50", ["2.50"], ["25"]),
        ("007", ["007"], ["7"]),
        (
            "A",
            ["A. Paris", "(A) Paris", "A: Paris", "A\nParis", "A is right", "Option A fits"],
            ["B, a city", "A city", "B. A city", "B: A city"],
        ),
        ("(A)", ["A) a city"], ["(B) a city"]),
        ("B", ["B, a city", "B Paris"], ["A. Paris"]),
        ("I", ["I. Paris", "It is I"], ["I think B", "I'm sure: B"]),
        ("A-ha", ["a-ha", "A ha"], ["ha"]),
        ("A lemon.", ["Lemon", "the lemon"], ["a lime"]),
    ],
)
def test_numbers_match_as_numbers_and_a_letter_is_no_article(answer, right, wrong):
    example = Example("?", [answer])
    assert [reply for reply in right + wrong if matches(example, reply)] == right


@pytest.mark.parametrize(
    "reply, rest",
    [
        (THINKING["reply"], "\n\nRome"),
        ("Madrid ? no</think>Rome", "Rome"),
        ("[THINK]Madrid ? no[/THINK]Rome", "Rome"),
        ("<|channel|>analysis<|message|>Madrid<|end|><|channel|>final<|message|>Rome", "Rome"),
        ("<think>\nMadrid ? I don't know", ""),
        ("<think>I don't know. Madrid ?</think> Rome.\nQ:", " Rome.\nQ:"),
    ],
)
def test_only_what_follows_the_thinking_is_judged(reply, rest):
    assert after_thinking(reply) == rest
    assert not matches(Example("?", ["Madrid"]), reply) and not abstains(reply)
    assert matches(Example("?", ["Rome"]), reply) == bool(rest)
    encoder = Encoder(tiny.tokenizer(), bos=False)
    tokens = encoder.encode(reply)
    spanned = encoder.decode([tokens[index] for index in answer_span(encoder, tokens)])
    assert spanned.strip() == answer_text(reply) == ("Rome" if rest else "")


def test_an_abstention_after_thinking_counts():
    assert abstains("<think>Madrid ?</think>\nUnknown")
