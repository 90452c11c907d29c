"""From the rows of a table to examples or texts."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

from lens_probes.data.cells import (
    as_items,
    as_json,
    as_list,
    as_number,
    as_strings,
    as_text,
    is_empty,
    is_missing_number,
)
from lens_probes.data.choices import AnswerFormat, find_gold, read_options
from lens_probes.data.columns import Roles, find_column, normalise
from lens_probes.data.files.table import Row, Table, column_names, located
from lens_probes.data.keywords import key_spans, popqa_spans
from lens_probes.data.prompt import Example, Range, Span
from lens_probes.data.roles import settle_roles

# Keys of `Example.meta` that change results. A column gets one only through its role.
SPECIAL_META = ("gold", "template", "continuation", "verbatim", "group", "popularity", "space")

Cells = dict[str, Any]
Choices = tuple[list[str], int | None]


def flat_rows(table: Table) -> list[Row]:
    """The rows that are not wholly empty, with nested objects as columns named `outer.inner`."""
    rows = [Row(row.where, dict(_flatten(row.cells))) for row in table.rows]
    rows = [row for row in rows if not all(map(is_empty, row.cells.values()))]
    if not rows:
        raise ValueError(f"{table.origin} has no rows of data.")
    return rows


def to_examples(
    origin: str, rows: list[Row], roles: Roles, answer_format: AnswerFormat | None = None
) -> list[Example]:
    """One example for each row, or an error that names the row."""
    options = _choices(origin, rows, roles, answer_format)
    all_decimals = _answers_are_decimals(rows, roles)
    examples = []
    for row, (choices, gold) in zip(rows, options, strict=True):
        with located(origin, row.where):
            answers = _answers(row.cells, roles)
            if all_decimals and answers[0].endswith(".0"):
                answers.append(answers[0].removesuffix(".0"))
            examples.append(_example(row.cells, roles, answers, choices, gold))
    return examples


def examples_by_usual_names(table: Table) -> list[Example]:
    rows = flat_rows(table)
    with located(table.origin):
        roles = settle_roles(rows, {}, None)
    return to_examples(table.origin, rows, roles)


def to_texts(table: Table, column: str | None) -> list[str]:
    """One column's texts, unchanged."""
    names = column_names(table.rows)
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
        holds_choices = isinstance(value, dict) and normalise(name) in ("choices", "options")
        if holds_choices and "text" not in value:  # Such as {"A": "red", "B": "blue"}.
            yield prefix + name, [{"label": label, "text": text} for label, text in value.items()]
        elif isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _answers_are_decimals(rows: Sequence[Row], roles: Roles) -> bool:
    """Whether the answers were saved as floats, so that 1918.0 may well stand for 1918."""
    if roles["choices"] or not roles["answers"]:
        return False
    values = (row.cells.get(roles["answers"][0]) for row in rows)
    return all(re.fullmatch(r"-?\d+\.\d+", str(value)) for value in values)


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
    return answers + _listed(cells, roles["aliases"])


def _listed(cells: Cells, names: Sequence[str]) -> list[str]:
    """The texts of a list role: all in one cell, or spread over several columns."""
    if len(names) == 1:
        return as_strings(as_items(cells.get(names[0])))
    return [text for name in names for text in as_strings(cells.get(name))]


def _example(
    cells: Cells, roles: Roles, answers: list[str], choices: list[str], gold: int | None
) -> Example:
    prompt, spans = _fill_subject(_prompt(cells, roles), _spans(cells, roles), cells, roles)
    meta = _meta(cells, roles)
    if gold is not None:
        # A list of several keys names further choices; only texts can serve as aliases.
        aliases = answers[1:] if answers[0].casefold() == choices[gold].casefold() else []
        answers = [choices[gold], *aliases]
        if choices.index(choices[gold]) != gold:
            meta["gold"] = gold
    elif answers and roles["wrong"]:
        choices = _listed(cells, roles["wrong"])
        if not choices:
            raise ValueError(f"the wrong answer (column {roles['wrong'][0]!r}) is missing.")
        choices.insert(random.Random(str(prompt)).randrange(len(choices) + 1), answers[0])
    marked = Example(prompt, spans=spans)
    ranges = {name: marked.ranges(name) for name in spans}
    if "subject" in ranges:
        meta.setdefault("group", " ".join(marked.text[a:b] for a, b in ranges["subject"]))
    if "relation" in ranges and "prop" in meta:
        meta.setdefault("relation", meta["prop"])
    if "key" not in ranges and (key := _key(ranges, marked.text, bool(answers and not choices))):
        ranges["key"] = key
    corrupted = _joined(cells, roles["corrupted"])
    return Example(prompt, list(dict.fromkeys(answers)), choices, ranges, meta, corrupted)


def _prompt(cells: Cells, roles: Roles) -> Any:
    prompt = _joined(cells, roles["prompt"])
    if prompt is None:
        raise ValueError(_missing_prompt(cells, roles))
    return prompt


def _joined(cells: Cells, names: Sequence[str]) -> Any:
    """A chat's messages, or the columns' texts with a line break between them; or None."""
    values = [value for name in names if not is_empty(value := cells.get(name))]
    if not values:
        return None
    if len(values) == 1 and isinstance(values[0], list):
        return values[0]
    texts = [as_text(value) for value in values]
    # A string keeps the spaces around it, which `as_text` removes.
    pairs = zip(values, texts, strict=True)
    return "\n".join(value if isinstance(value, str) else text for value, text in pairs)


def _missing_prompt(cells: Cells, roles: Roles) -> str:
    names = ", ".join(map(repr, roles["prompt"]))
    message = f"the prompt (column {names}) is missing. Fill it in or remove the row."
    used = {name for role_names in roles.values() for name in role_names}
    texts = [n for n, cell in cells.items() if n not in used and " " in str(cell).strip()]
    if texts:
        message += f" Or join columns: columns={{'prompt': {texts[:1] + roles['prompt']}}}."
    return message


def _spans(cells: Cells, roles: Roles) -> dict[str, Span]:
    columns = {role: roles[role] for role in ("subject", "relation", "key")}
    columns |= {name.removeprefix("spans."): [name] for name in roles["spans"]}
    return {
        span: places
        for span, names in columns.items()
        if (places := [place for name in names for place in _places(cells.get(name))])
    }


def _fill_subject(
    prompt: Any, spans: dict[str, Span], cells: Cells, roles: Roles
) -> tuple[Any, dict[str, Span]]:
    """Put the subject in place of a prompt's `{}`, and locate it exactly where that is possible."""
    if not isinstance(prompt, str) or not roles["subject"]:
        return prompt, spans
    subject = cells.get(roles["subject"][0])
    if isinstance(subject, str) and "subject" in spans and prompt.count("{}") == 1:
        start = prompt.index("{}")
        prompt = prompt.replace("{}", subject.strip())
        spans = spans | {"subject": (start, start + len(subject.strip()))}
    # PopQA's own wording also locates a subject such as "Who" or "the".
    exact = popqa_spans(prompt, str(cells.get("prop")))
    return prompt, spans | {n: exact[n] for n in exact if n == "subject" or n not in spans}


def _places(value: Any) -> list[Any]:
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
    # A corrupted prompt stays in `meta` too, where programs for release 0.1.0 look for it.
    used = {name for role in roles if role not in ("meta", "corrupted") for name in roles[role]}
    meta = {
        f"{name}_column" if name in SPECIAL_META else name: as_json(value)
        for name, value in cells.items()
        if name not in used
    }
    for role in ("group", "template"):
        if roles[role] and not is_empty(value := cells.get(roles[role][0])):
            meta[role] = as_text(value)
    if roles["popularity"] and not is_missing_number(value := cells.get(roles["popularity"][0])):
        meta["popularity"] = as_number(value)
        if meta["popularity"] is None:
            raise ValueError(f"the popularity {value!r} is not a number such as 1234.5.")
    return meta
