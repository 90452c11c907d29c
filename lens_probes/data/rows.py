"""From the rows of a table to examples or texts."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

from lens_probes.data.cells import as_json, as_list, as_strings, as_text, is_empty
from lens_probes.data.choices import AnswerFormat, find_gold, read_options
from lens_probes.data.columns import Columns, Roles, find_column, find_roles, normalise
from lens_probes.data.example import Example, Range, Span
from lens_probes.data.files.table import Row, Table, located
from lens_probes.data.keywords import key_spans, popqa_spans

# Keys of `Example.meta` that change results. A column gets one only through its role.
SPECIAL_META = ("gold", "template", "continuation", "verbatim", "group", "popularity")

Cells = dict[str, Any]
Choices = tuple[list[str], int | None]


def to_examples(
    table: Table, columns: Columns | None = None, answer_format: AnswerFormat | None = None
) -> list[Example]:
    """One example for each row that is not wholly empty, or an error that names the row."""
    rows = [Row(row.where, dict(_flatten(row.cells))) for row in table.rows]
    rows = [row for row in rows if not all(map(is_empty, row.cells.values()))]
    if not rows:
        raise ValueError(f"{table.origin} has no rows of data.")
    with located(table.origin):
        roles = _settle_roles(rows, columns)
    options = _choices(table.origin, rows, roles, answer_format)
    examples = []
    for row, choices in zip(rows, options, strict=True):
        with located(table.origin, row.where):
            examples.append(_example(row.cells, roles, *choices))
    return examples


def to_texts(table: Table, column: str | None) -> list[str]:
    """One column's texts, unchanged."""
    names = _names(table.rows)
    with located(table.origin):
        usual = [name for name in names if normalise(name) in ("text", "content", "document")]
        if column is None and len(usual or names) != 1:
            raise ValueError(f"choose the text among the columns {names}: column=...")
        name = find_column(column, names) if column else (usual or names)[0]
    texts = []
    for row in table.rows:
        with located(table.origin, row.where):
            if name not in row.cells:
                raise ValueError(f"there is no {name!r}.")
            value = row.cells[name]
            texts.append(value if isinstance(value, str) else as_text(value))
    return texts


def _flatten(cells: Cells, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in cells.items():
        if (
            isinstance(value, dict)
            and normalise(name) in ("choices", "options")
            and ("text" not in value)
        ):
            yield prefix + name, [{"label": label, "text": text} for label, text in value.items()]
        elif isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def _settle_roles(rows: list[Row], columns: Columns | None) -> Roles:
    """Roles by name, less those guesses that the values contradict."""
    if columns is not None and not isinstance(columns, Mapping):
        raise ValueError(f"columns= maps roles to columns, as in {{'prompt': 'q'}}: {columns!r}.")
    roles = find_roles(_names(rows), columns)
    prompts = [str(row.cells.get(roles["prompt"][0])) for row in rows]
    for role in {"subject", "key", "popularity", "choices", "wrong"} - set(columns or ()):
        if not roles[role]:
            continue
        values = [row.cells.get(roles[role][0]) for row in rows]
        filled = [pair for pair in zip(values, prompts, strict=True) if not is_empty(pair[0])]
        if role == "popularity":
            fits = all(_number(value) is not None for value, _ in filled)
        elif role in ("subject", "key"):  # MMLU's `subject` is a topic, and a `key` may be an id.
            fits = 2 * sum(_is_part(*pair) for pair in filled) > len(filled)
        else:
            fits = True
        if not filled or not fits:
            roles[role] = []
    if roles["choices"] and not roles["answers"] and "answers" not in (columns or ()):
        raise ValueError(
            f"there are choices, but none of {_names(rows)} has a usual name for the answer. "
            "Name it with columns={'answers': ...}, or pass None there if there is none."
        )
    return roles


def _is_part(value: Any, prompt: str) -> bool:
    if isinstance(value, list) or str(value).startswith("[") or "{}" in prompt:
        return True
    return isinstance(value, str) and len(value) > 1 and value.strip().lower() in prompt.lower()


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return None if not math.isfinite(number) else int(number) if number.is_integer() else number


def _choices(
    origin: str, rows: list[Row], roles: Roles, answer_format: AnswerFormat | None
) -> list[Choices]:
    """Each row's choices and the index of its gold one."""
    if not roles["choices"]:
        if answer_format is not None:
            raise ValueError(f"{origin} has no choices. Leave out answer_format=, or name them.")
        return [([], None)] * len(rows)
    keyed = []
    for where, cells in rows:
        with located(origin, where):
            labels = cells.get(roles["labels"][0]) if roles["labels"] else None
            options = read_options([cells.get(name) for name in roles["choices"]], labels)
            answer = _answers(cells, roles)[0] if roles["answers"] else ""
        keyed.append((f"{origin}, {where}", answer, options))
    kept = [list(filter(None, options.texts)) for _, _, options in keyed]
    if not roles["answers"]:
        return [(texts, None) for texts in kept]
    golds = find_gold(keyed, roles["answers"][0], answer_format)
    return [
        (texts, gold - options.texts[:gold].count(""))
        for texts, gold, (_, _, options) in zip(kept, golds, keyed, strict=True)
    ]


def _answers(cells: Cells, roles: Roles) -> list[str]:
    answers = [text for name in roles["answers"] for text in as_strings(cells.get(name))]
    if roles["answers"] and not answers:
        raise ValueError(
            f"the answer (column {roles['answers'][0]!r}) is missing. Fill it in or remove the row."
            " If pandas read the table, keep_default_na=False keeps answers such as NA and None."
        )
    for name in roles["aliases"]:
        value = cells.get(name)
        if isinstance(value, str) and as_list(value) is None:
            value = value.split("|")
        answers += as_strings(value)
    return answers


def _example(cells: Cells, roles: Roles, choices: list[str], gold: int | None) -> Example:
    prompt, spans = _prompt(cells, roles)
    answers, meta = _answers(cells, roles), _meta(cells, roles)
    if gold is not None:
        # A list of several keys names further choices; only texts can serve as aliases.
        aliases = answers[1:] if answers[0].casefold() == choices[gold].casefold() else []
        answers = [choices[gold], *aliases]
        if choices.index(choices[gold]) != gold:
            meta["gold"] = gold
    elif answers and roles["wrong"]:
        choices = [text for name in roles["wrong"] for text in as_strings(cells.get(name))]
        if not choices:
            raise ValueError(f"the wrong answer (column {roles['wrong'][0]!r}) is missing.")
        choices.insert(random.Random(str(prompt)).randrange(len(choices) + 1), answers[0])
    found = Example(prompt, spans=spans)
    ranges = {name: found.ranges(name) for name in spans}
    if "subject" in ranges:
        meta.setdefault("group", " ".join(found.text[a:b] for a, b in ranges["subject"]))
    if "relation" in ranges and "prop" in meta:
        meta.setdefault("relation", meta["prop"])
    if "key" not in ranges and (key := _key(ranges, found.text, bool(answers and not choices))):
        ranges["key"] = key
    return Example(prompt, list(dict.fromkeys(answers)), choices, ranges, meta)


def _prompt(cells: Cells, roles: Roles) -> tuple[Any, dict[str, Span]]:
    """The prompt and the spans that the row gives for it."""
    prompt = cells.get(roles["prompt"][0])
    if is_empty(prompt):
        raise ValueError(
            f"the prompt (column {roles['prompt'][0]!r}) is missing. Fill it in or remove the row."
        )
    if not isinstance(prompt, list):
        text = as_text(prompt)
        prompt = prompt if isinstance(prompt, str) else text
    named = {role: roles[role] for role in ("subject", "relation", "key")}
    named |= {name.removeprefix("spans."): [name] for name in roles["spans"]}
    spans: dict[str, Any] = {
        span: parts
        for span, names in named.items()
        if (parts := [part for name in names for part in _parts(cells.get(name))])
    }
    if isinstance(prompt, str) and roles["subject"]:
        subject = cells.get(roles["subject"][0])
        if isinstance(subject, str) and "subject" in spans and prompt.count("{}") == 1:
            start = prompt.index("{}")
            prompt = prompt.replace("{}", subject.strip())
            spans["subject"] = (start, start + len(subject.strip()))
        # PopQA's own wording also locates a subject such as "Who" or "the".
        exact = popqa_spans(prompt, str(cells.get("prop")))
        spans |= {name: exact[name] for name in exact if name == "subject" or name not in spans}
    return prompt, spans


def _parts(value: Any) -> list[Any]:
    """A span's substrings and character ranges."""
    items = as_list(value)
    if items is None:
        return [text] if (text := as_text(value)) else []
    return [items] if items and all(isinstance(item, int) for item in items) else items


def _key(spans: dict[str, list[Range]], text: str, open_question: bool) -> list[Range]:
    if "subject" in spans:
        return sorted(spans["subject"] + spans.get("relation", []))
    return key_spans(text) if open_question and "relation" not in spans else []


def _meta(cells: Cells, roles: Roles) -> dict[str, Any]:
    used = {name for names in roles.values() for name in names}
    meta = {
        f"{name}_column" if name in SPECIAL_META else name: as_json(value)
        for name, value in cells.items()
        if name not in used
    }
    for role in ("group", "template", "popularity"):
        if roles[role] and not is_empty(value := cells.get(roles[role][0])):
            meta[role] = _number(value) if role == "popularity" else as_text(value)
            if meta[role] is None:
                raise ValueError(f"the popularity {value!r} is not a number such as 1234.5.")
    return meta
