"""Rows of the open question sets as examples: a bare question, its aliases and its key words."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from lens_probes.data.example import Example
from lens_probes.data.keywords import key_spans, popqa_spans

Row = Mapping[str, Any]


def popqa(row: Row) -> Example:
    aliases = row["possible_answers"]
    aliases = json.loads(aliases) if isinstance(aliases, str) else aliases
    gold = [row["obj"]] if row.get("obj") in aliases else []
    meta = {"bare_question": True, "relation": row["prop"], "group": row["subj"] or row["question"]}
    if row.get("s_pop") is not None:
        meta["popularity"] = row["s_pop"]
    spans = popqa_spans(row["question"], row["prop"]) or _key_span(row["question"])
    return Example(row["question"], _distinct([*gold, *aliases]), spans=spans, meta=meta)


def trivia_qa(row: Row) -> Example:
    return _question(row["question"], [row["answer"]["value"], *row["answer"]["aliases"]])


def hotpot_qa(row: Row) -> Example:
    meta = {name: row[name] for name in ("type", "level") if name in row}
    return _question(row["question"], [row["answer"]], **meta)


def nq_open(row: Row) -> Example:
    return _question(row["question"], row["answer"])


def _question(question: str, answers: Iterable[str], **meta: Any) -> Example:
    return Example(
        question, _distinct(answers), spans=_key_span(question), meta={"bare_question": True} | meta
    )


def _key_span(question: str) -> dict[str, list[tuple[int, int]]]:
    ranges = key_spans(question)
    return {"key": ranges} if ranges else {}


def _distinct(answers: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(answer.strip() for answer in answers if answer.strip()))
