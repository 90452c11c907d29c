"""What every file is read into: rows of named cells that know where they came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from lens_probes.data.cells import as_json, is_empty
from lens_probes.data.columns import Columns, header_score, normalise
from lens_probes.data.limits import check_cell

HEADER_SEARCH_ROWS = 30
_TITLES = ("prompts", "questions", "inputs")

Grid = Sequence[tuple[str, Sequence[Any]]]


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]


@dataclass(frozen=True)
class Table:
    origin: str
    rows: list[Row]

    def __post_init__(self) -> None:
        if not self.rows:
            raise ValueError(f"{self.origin} has no rows of data.")
        for row in self.rows:
            with located(self.origin, row.where):
                check_cell(row.cells)


@contextmanager
def located(*place: str) -> Iterator[None]:
    """Put the file and row in front of an error's message."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{', '.join(place)}: {error}") from error


def numbered(origin: str, records: Iterable[dict[str, Any]]) -> Table:
    return Table(origin, [Row(f"row {n}", cells) for n, cells in enumerate(records, 1)])


def find_header(grid: Grid, columns: Columns | None) -> tuple[int, int]:
    """The score and index of the early row that has the most known column names."""
    scores = [
        header_score([cell for cell in cells if isinstance(cell, str)], columns)
        for _, cells in grid[:HEADER_SEARCH_ROWS]
    ]
    if not any(scores):
        return 0, 0
    best = max(scores)
    index = scores.index(best)
    # "Prompts" directly above "prompt" is a title.
    titled = normalise("".join(str(cell or "") for cell in grid[index][1])) in _TITLES
    return best, index + (titled and scores[index + 1 : index + 2] == [best])


def from_grid(origin: str, grid: Grid, columns: Columns | None) -> Table:
    """A table from `(place, cells)` rows, of which one is the header and those above a title."""
    grid = [(where, cells) for where, cells in grid if not all(map(is_empty, cells))]
    if not grid:
        raise ValueError(f"{origin} is empty.")
    score, start = find_header(grid, columns)
    if not score:
        first = [str(as_json(cell))[:40] for cell in grid[0][1][:12] if not is_empty(cell)]
        raise ValueError(
            f"{origin}: no header names the prompt column; {grid[0][0]} is {first}. Add a header "
            "such as 'question,answer', or name yours: columns={'prompt': ..., 'answers': ...}."
        )
    with located(origin, grid[start][0]):
        header = _names(grid[start][1])
    rows = []
    for where, cells in grid[start + 1 :]:
        if list(cells) == list(grid[start][1]) and len(header) > 1:  # Files joined end to end.
            continue
        if extra := [cell for cell in cells[len(header) :] if not is_empty(cell)]:
            raise ValueError(
                f"{origin}, {where}: {extra[0]!r:.60} lies beyond the header's {len(header)} "
                "columns. Put quotes around a cell that holds the separator, or name the column."
            )
        named = zip(header, cells, strict=False)
        rows.append(Row(where, {name: cell for name, cell in named if name}))
    return Table(origin, rows)


def check_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(f"{count} columns are named {name!r}. Rename or remove all but one.")


def _names(cells: Sequence[Any]) -> list[str]:
    """The header's names. An unnamed column before the last, such as an index, stays ''."""
    names = ["" if is_empty(cell) else str(as_json(cell)).strip() for cell in cells]
    while not names[-1]:
        names.pop()
    check_distinct(name if normalise(name) else "" for name in names)
    return names
