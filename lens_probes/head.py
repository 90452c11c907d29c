"""The address of an attention head."""

from __future__ import annotations

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple


class Head(NamedTuple):
    """An attention head. Both indices start at 0; with grouped queries, `head` is a query head.

    Wherever heads are wanted, `(9, 6)`, `"9.6"` and `"L9H6"` serve too.

    >>> str(lp.Head(layer=9, head=6))
    'L9H6'
    """

    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"


HeadLike = Head | tuple[int, int] | str
Heads = HeadLike | Iterable[HeadLike]


def as_head(value: Any) -> Head:
    """Read `Head(9, 6)`, `(9, 6)`, `"9.6"` or `"L9H6"`."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+)\.(\d+)|L(\d+)H(\d+)", value.strip(), re.IGNORECASE)
        if not match:
            raise ValueError(f"{value!r} is not a head. Write '9.6', 'L9H6' or (9, 6).")
        return Head(*(int(digits) for digits in match.groups() if digits is not None))
    if isinstance(value, float):
        raise TypeError(f"A float cannot name a head (10.10 is 10.1). Write '{value}' or a pair.")
    if not _is_pair(value):
        raise TypeError(f"{value!r} is not a head. Write '9.6', 'L9H6' or (9, 6).")
    if min(value) < 0:
        raise ValueError(f"Head{tuple(value)} does not exist: layers and heads count from 0.")
    return Head(int(value[0]), int(value[1]))


def as_heads(values: Any) -> tuple[Head, ...]:
    """Read one head or several, in order and without repeats."""
    if hasattr(values, "blocks"):
        raise TypeError(
            "An intervention takes no model: it is a value that you pass to a readout, as in "
            "lp.logit_lens(model, examples, {'no 4.3': lp.scale_heads('4.3')})."
        )
    single = isinstance(values, str) or not isinstance(values, Iterable)
    if single or (isinstance(values, tuple) and _is_pair(values)):
        values = [values]
    heads = tuple(dict.fromkeys(as_head(value) for value in values))
    if not heads:
        raise ValueError("No heads were given, so the edit would do nothing.")
    return heads


def by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    """The head indices in each layer, all in ascending order."""
    grouped: dict[int, list[int]] = {}
    for layer, head in sorted(heads):
        grouped.setdefault(layer, []).append(head)
    return grouped


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(isinstance(index, Integral) and not isinstance(index, bool) for index in value)
    )
