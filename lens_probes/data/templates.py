"""Templates: text around a prompt, in which `{name}` stands for a column's value."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lens_probes.data.cells import as_strings, as_text, is_empty
from lens_probes.data.columns import Columns, header_score
from lens_probes.data.files.table import Row, column_names
from lens_probes.data.prompt import Example, split_template, surround

# In "Write it as \boxed{answer}" the braces are LaTeX, and must not fetch the answer.
_FIELD = re.compile(r"(?<!\\boxed)\{([^{}\n]+)\}")


def fields(template: str | None) -> list[str]:
    """What stands in braces, other than `prompt`. Only those that name a column are filled in."""
    return [name for name in _FIELD.findall(template or "") if name != "prompt"]


def header_hint(template: str | None, columns: Columns) -> Columns:
    """`columns`, with the columns of a template without `{prompt}`, by which to find the header."""
    if template is None or "{prompt}" in template or not fields(template):
        return columns
    return {"prompt": fields(template), **columns}


def choose_prompt(
    template: str | None, rows: Sequence[Row], columns: Columns
) -> tuple[str | None, Columns]:
    """Let one column of a template without `{prompt}` be the prompt, to which spans refer."""
    if template is None or "{prompt}" in template:
        return template, columns
    names = column_names(rows)
    candidates = [name for name in fields(template) if name in names]
    if "prompt" in columns:
        candidates = [name for name in candidates if name == str(columns["prompt"])]
    if not candidates:
        return template, columns

    def merit(name: str) -> tuple[bool, int]:
        always_filled = not any(is_empty(row.cells.get(name)) for row in rows)
        return always_filled, header_score([name], None)

    chosen = max(candidates, key=merit)
    return template.replace(f"{{{chosen}}}", "{prompt}", 1), {**columns, "prompt": chosen}


def fill(
    template: str, example: Example, cells: Mapping[str, Any], names: Collection[str], *, chat: bool
) -> Example:
    """The example in the template, with its row's `cells` in place of the columns' `names`."""

    def value_of(field: re.Match[str]) -> str:
        if field[1] not in names:
            return field[0]
        value = cells.get(field[1])
        return "\n".join(as_strings(value)) if isinstance(value, list) else as_text(value)

    before, after = (_FIELD.sub(value_of, side) for side in split_template(template))
    return surround(example, before, after, chat=chat)
