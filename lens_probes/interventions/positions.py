"""Where in each example an edit applies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from lens_probes.data.tokens import Item

Positions = str | int | Iterable[str | int] | None


@dataclass(frozen=True)
class Where:
    """Span names, `"last"`, `"answer"` and indices into the prompt; or None for every token."""

    parts: tuple[str | int, ...] | None

    @classmethod
    def of(cls, positions: Positions) -> Where:
        if positions is None:
            return cls(None)
        given: Any = positions.tolist() if hasattr(positions, "tolist") else positions
        parts = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        for part in parts:
            if isinstance(part, bool) or not isinstance(part, str | Integral):
                raise TypeError(
                    f"A position is a span's name, 'last', 'answer' or an integer, not {part!r}."
                )
        if not parts:
            raise ValueError(
                "No positions were given, so the edit would do nothing. None means all."
            )
        return cls(tuple(part if isinstance(part, str) else int(part) for part in parts))

    def __repr__(self) -> str:
        return repr(None if self.parts is None else list(self.parts))

    @property
    def needs_examples(self) -> bool:
        return any(
            isinstance(part, str) and part not in ("last", "answer") for part in self.parts or ()
        )

    def codes(self, item: Item) -> list[int]:
        size = item.n_prompt
        chosen = [int(self.parts is None)] * (size + 1)
        for part in self.parts or ():
            if part == "answer":
                chosen[size] = 1
            elif part == "last":
                chosen[size - 1] = 1
            elif isinstance(part, str):
                if part not in item.spans:
                    raise ValueError(
                        f"{item.label} has no span {part!r}. Positions can be 'last', 'answer', "
                        f"integers or its spans: {sorted(item.spans)}."
                    )
                for position in item.spans[part]:
                    chosen[position] = 1
            elif -size <= part < size:
                chosen[part % size] = 1
            else:
                raise ValueError(
                    f"Position {part} does not exist in {item.label}: it has 0-{size - 1}."
                )
        return chosen

    def among_fed(self, item: Item) -> list[int]:
        """The chosen positions among the tokens that the model is given."""
        codes = self.codes(item)
        return [
            position for position in range(len(item.ids)) if codes[min(position, item.n_prompt)]
        ]

    def check(self, items: Sequence[Item]) -> None:
        if not sum(len(self.among_fed(item)) for item in items):
            raise ValueError(
                f"positions={self} selects no token that the model reads here, so the edit cannot "
                "take effect. An answer's first token is predicted at 'last'."
            )
