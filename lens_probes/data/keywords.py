"""Find the key words of a question: what it is about, and the property that it asks for."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterable

from lens_probes.data.prompt import Range
from lens_probes.public import public

_QUESTION_WORDS = frozenset(
    ["who", "whom", "whose", "what", "which", "when", "where", "why", "how"]
)
_GRAMMAR = """
    a about according after against all along also am among an and another any are around as at
    be because been before being besides between both but by called can could did do does during
    each either for from give had has have he her hers him his i if in into is it its kind known
    many may me might more most much must my name named near neither no nor not of off on once
    one only onto or other our out over shall she should since so some sort such than that the
    their them then there these they this those though through to type under until up upon us
    was we were whether while will with within without would you your
"""
_FUNCTION_WORDS = _QUESTION_WORDS | frozenset(_GRAMMAR.split())
_NAME_LINKS = frozenset(["of", "the", "de", "del", "der", "di", "da", "la", "van", "von", "upon"])
_WORD = re.compile(r"\w+(?:(?:[-.&/]|['’](?!s\b)|(?<=\d)[,:](?=\d))\w+)*(?P<possessive>['’]s\b)?")
_QUOTED = re.compile(
    r"""(?<!\w)
    (?: "{1,3} [^\s"] [^"]{0,200} "+ | “ [^“”]{1,200} ” | ['‘] (?:[^'‘’]|['’](?=\w)){1,200} ['’] )
    (?!\w)""",
    re.VERBOSE,
)
_PROPERTY_WORDS = 3

# PopQA's sixteen questions, with the words that name the property in brackets.
_POPQA_QUESTIONS = {
    "author": "Who is the [author] of {}?",
    "capital": "What is the [capital] of {}?",
    "capital of": "What is {} the [capital] of?",
    "color": "What [color] is {}?",
    "composer": "Who was the [composer] of {}?",
    "country": "In what [country] is {}?",
    "director": "Who was the [director] of {}?",
    "father": "Who is the [father] of {}?",
    "genre": "What [genre] is {}?",
    "mother": "Who is the [mother] of {}?",
    "occupation": "What is {}'s [occupation]?",
    "place of birth": "In what [city] was {} [born]?",
    "producer": "Who was the [producer] of {}?",
    "religion": "What is the [religion] of {}?",
    "screenwriter": "Who was the [screenwriter] for {}?",
    "sport": "What [sport] does {} play?",
}


@public
def key_spans(question: str) -> list[Range]:
    """The character ranges of a question's key words, in order and without overlap.

    Marked are quoted titles, capitalised names, numbers, and up to three content words after the
    question word (the property asked for). Where that finds no name or title, as in lower-case
    text, every content word is marked. The rules are for English. At least one word always stays
    unmarked, and the result may be empty.

    Args:
        question: Any text, without a template around it.

    >>> lp.key_spans("What is the capital of New Zealand?")
    [(12, 19), (23, 34)]
    """
    words = [
        (match.start(), match.start("possessive") if match["possessive"] else match.end())
        for match in _WORD.finditer(question)
    ]
    texts = [question[start:end] for start, end in words]
    content = {i for i, text in enumerate(texts) if not _is_function_word(text)}
    named = _quoted(question, words) | _names(question, words, content)
    if named:
        numbers = {i for i in content if texts[i][0].isdigit()}
        marked = named | numbers | _property(texts, content - named - numbers)
    else:
        marked = content
    if len(marked) == len(words):
        marked = named if len(named) < len(words) else set()
    return _join(question, (words[i] for i in sorted(marked)))


def popqa_spans(question: str, relation: str) -> dict[str, list[Range]]:
    """The spans `subject`, `relation` and `key` of a PopQA question; none if it was reworded."""
    if relation not in _POPQA_QUESTIONS:
        return {}
    pattern = re.escape(_POPQA_QUESTIONS[relation]).replace(r"\{\}", "(?P<subject>.*)")
    match = re.fullmatch(pattern.replace(r"\[", "(").replace(r"\]", ")"), question)
    if not match:
        return {}
    groups = [match.span(group) for group in range(1, match.re.groups + 1)]
    words = [span for span in groups if span != match.span("subject")]
    if not match["subject"].strip():  # Three questions lack their subject, and so their key.
        return {"relation": words}
    return {"subject": [match.span("subject")], "relation": words, "key": groups}


def _is_function_word(word: str) -> bool:
    acronym = len(word) > 1 and word.isupper() and word.lower() in ("us", "it", "am")
    return word.lower() in _FUNCTION_WORDS and not acronym


def _quoted(question: str, words: list[Range]) -> set[int]:
    """The indices of the words inside quotation marks."""
    marked: set[int] = set()
    # TriviaQA wraps some whole questions in quotes, and doubles those inside.
    wrapped = question.startswith('"') and question.rstrip().endswith('"') and '""' in question
    for match in _QUOTED.finditer(" " + question[1:] if wrapped else question):
        inside = set(range(*(bisect_left(words, (edge, 0)) for edge in match.span())))
        if len(inside) < len(words):
            marked |= inside
    return marked


def _names(question: str, words: list[Range], content: set[int]) -> set[int]:
    """The indices of the words that belong to a capitalised name."""
    texts = [question[start:end] for start, end in words]
    capitalised = {i for i, text in enumerate(texts) if text[0].isupper()}
    names = capitalised & content
    if question.isupper():
        return set()
    # Inside a sentence, a capital makes a function word part of a title: "sang Let It Be".
    names |= {
        i
        for i in capitalised - {0}
        if question[words[i - 1][1] : words[i][0]].isspace() and capitalised & {i - 1, i + 1} - {0}
    }
    # One or two linking words between names belong to them: "Battle of the Somme".
    for i in sorted(names):
        for links in ([i + 1], [i + 1, i + 2]):
            if links[-1] + 1 in names and all(texts[j] in _NAME_LINKS for j in links):
                names.update(links)
    return names


def _property(texts: list[str], plain: set[int]) -> set[int]:
    """The first run of plain words after the question word, or else the last run before it."""
    asks = [i for i, text in enumerate(texts) if text.lower() in _QUESTION_WORDS]
    # A question word at the start is the one that asks; otherwise earlier ones are relative.
    ask = 0 if not asks else asks[0] if asks[0] <= 2 else asks[-1]
    later = [i for i in plain if i > ask]
    index, step = (min(later), 1) if later else (max(plain, default=-1), -1)
    run: set[int] = set()
    while index in plain and len(run) < _PROPERTY_WORDS:
        run.add(index)
        index += step
    return run


def _join(question: str, words: Iterable[Range]) -> list[Range]:
    """Merge the ranges of words that stand next to each other."""
    ranges: list[Range] = []
    for start, end in words:
        if ranges and question[ranges[-1][1] : start].strip() in ("", "'s", "’s", "&", ":", "."):
            start = ranges.pop()[0]
        ranges.append((start, end))
    return ranges
