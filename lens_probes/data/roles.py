"""Check the roles that columns got by their names against the values in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lens_probes.data.cells import RECIPES, as_number, is_empty, is_missing_number
from lens_probes.data.columns import Columns, Roles, find_roles, normalise
from lens_probes.data.files.table import Row, column_names

_BINARY_LABELS = {"0", "1", "0.0", "1.0", "true", "false"}
_ENDS_THAT_ASK = ("?", ":", "=", " is")


def settle_roles(rows: Sequence[Row], columns: Columns, template: str | None) -> Roles:
    """Roles by name, less those guesses that the values contradict. What `columns` says stands."""
    names = column_names(rows)
    try:
        roles = find_roles(names, columns)
    except ValueError:
        # Where a row has a sentence of its own, that is the likelier prompt.
        if not any(isinstance(cell, str) and " " in cell for cell in rows[0].cells.values()):
            _refuse_nested_rows(rows[0])
        raise
    prompts = ["\n".join(str(row.cells.get(n) or "") for n in roles["prompt"]) for row in rows]
    for role in ("subject", "key", "popularity", "choices", "wrong", "corrupted"):
        if roles[role] and role not in columns:
            values = [row.cells.get(roles[role][0]) for row in rows]
            if not _values_fit(role, values, prompts):
                roles[role] = []
    if "answers" in columns:
        return roles
    if roles["choices"] and not roles["answers"]:
        raise ValueError(
            f"there are choices, but none of {names} has a usual name for the answer. "
            "Name it with columns={'answers': ...}, or pass None there if there is none."
        )
    # "A trout is a fish." with the label 1 is for a probe. Fed as an answer, the 1 would leak.
    posed = [(template or "{prompt}").replace("{prompt}", prompt) for prompt in prompts]
    asks = most(posed, lambda prompt: prompt.rstrip().endswith(_ENDS_THAT_ASK))
    if answers_are_class_labels(rows, roles) and not asks:
        roles["meta"], roles["answers"] = roles["meta"] + roles["answers"], []
    return roles


def answers_are_class_labels(rows: Sequence[Row], roles: Roles) -> bool:
    """Whether the answers come from a column `label` of 0 and 1, or true and false, alone."""
    if roles["choices"] or roles["wrong"] or list(map(normalise, roles["answers"])) != ["label"]:
        return False
    return {str(row.cells.get(roles["answers"][0])).lower() for row in rows} <= _BINARY_LABELS


def most(values: Iterable[Any], test: Callable[[Any], object]) -> bool:
    """Whether more than half of the values pass the test. Not so if there are none."""
    passed = [bool(test(value)) for value in values]
    return 2 * sum(passed) > len(passed)


def _values_fit(role: str, values: list[Any], prompts: list[str]) -> bool:
    filled = [pair for pair in zip(values, prompts, strict=True) if not is_empty(pair[0])]
    if role == "popularity":
        present = [value for value in values if not is_missing_number(value)]
        return bool(present) and all(as_number(value) is not None for value in present)
    if role in ("subject", "key"):  # MMLU's `subject` is a topic, and a `key` may be an id.
        return most(filled, lambda pair: _could_be_span(*pair))
    if role == "corrupted":  # A column of that name may also say yes or no.
        return most(filled, lambda pair: isinstance(pair[0], list) or " " in str(pair[0]).strip())
    return bool(filled)


def _could_be_span(value: Any, prompt: str) -> bool:
    if isinstance(value, list) or str(value).startswith("[") or "{}" in prompt:
        return True
    return isinstance(value, str) and len(value) > 1 and value.strip().lower() in prompt.lower()


def _refuse_nested_rows(row: Row) -> None:
    """No `columns=` can reach into a list of records, so that advice would not help."""
    for name, value in row.cells.items():
        is_records = isinstance(value, list) and value and isinstance(value[0], dict)
        if is_records and "role" not in value[0]:
            raise ValueError(
                f"the examples are nested in lists under {name!r}. Flatten them to one row each "
                f"with pandas.json_normalize: {RECIPES}"
            ) from None
