"""Ask a question, find the answer in the reply, and judge it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from lens_probes.data.example import Example
from lens_probes.data.tokens import Encoder

# Saved probes name these prompts rather than hold them, so they must not change.
# A base model needs a demonstration: a bare "Q: … A:" mostly gets an empty line.
BASE = {
    "question": "Q: Who wrote Emma?\nA: Austen\nQ: {prompt}\nA:",
    "abstain": (
        "Q: Who wrote Emma?\nA: Austen\nQ: Who built the first mill in Orvane?\nA: I don't know\n"
        "Q: How many legs does a spider have?\nA: Eight\n"
        "Q: In what year was Tesk Halloran born?\nA: I don't know\nQ: {prompt}\nA:"
    ),
}
CHAT = {
    "question": "Answer in a few words. {prompt}",
    "abstain": 'Answer in a few words, or say "I don\'t know" if you are not sure. {prompt}',
}
# Without this exchange, a small chat model restates the question and runs out of tokens.
_CHAT_DEMONSTRATION = (
    {"role": "user", "content": "Give only the answer, in a few words. Who wrote Emma?"},
    {"role": "assistant", "content": "Austen"},
)
_ABSTAINS = re.compile(
    r"\b(i (really )?(do not|dont) (know|have)|i(m| am) (not sure|not certain|unsure|unable|not aware)|"
    r"i (cannot|cant|couldnt) (answer|say|tell|find|provide)|i have no (idea|information))\b|"
    r"^(unknown|not sure|no idea|dont know)$"
)


_WORDS = re.compile(
    r"""(?:(?<![\w.])-)? (?:(?<![\w.])\.)? \d+ (?:[./]\d+)* (?!\w)  # A number.
    | [\u3040-\u9fff]  # Scripts without spaces go character by character.
    | (?:[^\W_\u3040-\u9fff] | [\u0900-\u0eff])+ (?:[+\#]+(?!\w))?  # A word, with vowel signs.""",
    re.VERBOSE,
)


def asked(example: Example, style: str, encoder: Encoder, template: str | None = None) -> Example:
    """A bare question in the form that this model answers. A chat keeps the turns that it has."""
    if template is not None:
        return example.wrap(template)
    chat = bool(encoder.tokenizer.chat_template)
    if chat and style == "question" and isinstance(example.prompt, str):
        turn = {"role": "user", "content": example.prompt}
        return replace(example.wrap(), prompt=[*_CHAT_DEMONSTRATION, turn])
    return example.wrap((CHAT if chat else BASE)[style], chat=chat)


def normalise(text: str) -> str:
    """Lower case, without accents, punctuation or a leading article. Numbers keep their signs."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    letters = re.sub(
        r"['’]s\b|['’]|(?<=\b[^\W\d])\.|(?<=\d),(?=\d{3})", "", letters.replace("−", "-")
    )
    words = _WORDS.findall(letters)
    return (
        " ".join(words[1:] if words[1:] and words[0] in ("a", "an", "the") else words)
        or text.strip()
    )


def matches(example: Example, text: str) -> bool:
    """Whether an accepted answer occurs in the text as whole words."""
    padded = f" {normalise(text)} "
    return any(answer.strip() and f" {normalise(answer)} " in padded for answer in example.answers)


def abstains(text: str) -> bool:
    return bool(_ABSTAINS.search(normalise(text)))


def answer_span(encoder: Encoder, tokens: Sequence[int]) -> range:
    """The tokens of the reply's first line, less white space and closing punctuation.

    The gold answer plays no part, so the span cannot leak whether the reply is right.
    """
    text = encoder.decode(tokens)
    line = re.search(r"\S[^\n]*", text)
    if line is None or not (content := line[0].rstrip(" \t\r.,;:!?")):
        return range(0)
    start, end = line.start(), line.start() + len(content)
    prefixes = [encoder.decode(tokens[: count + 1]) for count in range(len(tokens))]
    first = next(i for i, prefix in enumerate(prefixes) if len(prefix) > start)
    return range(
        first, 1 + next(i for i, prefix in enumerate(prefixes) if prefix.startswith(text[:end]))
    )
