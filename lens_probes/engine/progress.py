"""Progress bars. One shows at a time. It names its step, and counts heads or examples, not passes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
SECONDS_BEFORE_SHOWING = 2
SECONDS_BETWEEN_LOG_LINES = 60
_FORMAT = "{desc} {n:.0f}/{total:.0f}{unit} |{bar}| {elapsed}<{remaining}"

_headings: ContextVar[tuple[str, ...]] = ContextVar("headings", default=())
_counted: ContextVar[tuple[str, int] | None] = ContextVar("counted", default=None)
# Where a bar that is opened now reports the share of its work that it has done.
_outer: ContextVar[Callable[[float], None] | None] = ContextVar("outer", default=None)


@contextmanager
def heading(text: str) -> Iterator[None]:
    """Put this before the name of every bar inside, as in "Step 2/5, lens"."""
    with _setting(_headings, (*_headings.get(), text)):
        yield


@contextmanager
def counting(name: str, total: int) -> Iterator[None]:
    """Let the bar inside have this name and count up to `total`, as in "Sweeping heads 31/144"."""
    with _setting(_counted, (name, total)):
        yield


def step_name(name: str) -> Callable[[T], T]:
    """Decorate a measurement with what its bar says."""

    def named(measurement: Any) -> Any:
        measurement.step_name = name
        return measurement

    return named


class Bar:
    """Counts work in any unit of the caller's, and reports the share that is done."""

    def __init__(self, total: float, report: Callable[[float], None]) -> None:
        self._total, self._done, self._report = max(total, 1), 0.0, report

    def update(self, amount: float = 1) -> None:
        self._done += amount
        self._report(min(1, self._done / self._total))

    @contextmanager
    def part(self, amount: float) -> Iterator[None]:
        """A bar that is opened inside moves this one, by `amount` in all."""
        with _setting(
            _outer, lambda share: self._report((self._done + share * amount) / self._total)
        ):
            yield
        self.update(amount)


@contextmanager
def bar(total: float, name: str, unit: str, count: int, *, silent: bool) -> Iterator[Bar]:
    """A bar for `total` work, which is shown as `count` of the user's `unit`."""
    if (outer := _outer.get()) is not None or silent:
        yield Bar(total, outer or (lambda share: None))
        return
    unit = f" {unit}"
    if (counted := _counted.get()) is not None:
        (name, count), unit = counted, ""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(
        total=count,
        desc=": ".join([*_headings.get(), name]),
        unit=unit,
        bar_format=_FORMAT,
        leave=False,
        delay=SECONDS_BEFORE_SHOWING if is_watched else SECONDS_BETWEEN_LOG_LINES,
        mininterval=0.1 if is_watched else SECONDS_BETWEEN_LOG_LINES,
        maxinterval=SECONDS_BETWEEN_LOG_LINES,
        miniters=0,
    ) as shown:
        yield Bar(total, lambda share: shown.update(max(0, min(1, share) * count - shown.n)))


@contextmanager
def hidden() -> Iterator[None]:
    """No bar shows inside. For small jobs beside the one that is being counted."""
    with _setting(_outer, lambda share: None):
        yield


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # After Ctrl-C this can run late, outside the call's context.
            variable.reset(token)
