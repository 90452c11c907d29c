"""Checks on arguments, with messages that name the value and what is allowed."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral
from typing import Any


def one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in list(allowed):
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, allowed))}.")


def at_least(minimum: int, **values: Any) -> None:
    """Each value must be None, or a whole number no smaller than `minimum`."""
    for name, value in values.items():
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name}={value!r} must be a whole number, {minimum} or more.")
        if int(value) < minimum:
            raise ValueError(f"{name}={value} must be {minimum} or more.")
