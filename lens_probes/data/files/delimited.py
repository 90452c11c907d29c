"""CSV and TSV, with whichever separator the file really uses."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from lens_probes.data import limits
from lens_probes.data.columns import Columns, needed_width
from lens_probes.data.files.table import HEADER_SEARCH_ROWS, Table, find_header, from_grid

SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"


def read_delimited(origin: str, text: str, columns: Columns | None, header: bool) -> Table:
    with _cell_limit():
        separator = (_separator_by_header if header else _separator_by_width)(text, columns)
        try:
            grid = list(_rows(origin, text, separator))
        except ValueError:
            # Many programs write tab-separated files without any quoting.
            if separator != "\t":
                raise
            grid = list(_rows(origin, text, separator, quoted=False))
    table = from_grid(origin, grid, columns, header)
    if header and separator == _NO_SEPARATOR:
        _check_single_column(table, text)
    return table


def _separator_by_header(text: str, columns: Columns | None) -> str:
    """The separator under which some early row has the most known column names."""

    def score_and_width(separator: str) -> tuple[int, int]:
        rows = _first_rows(text, separator)
        score, index = find_header([("", cells) for cells in rows], columns)
        return score, len(rows[index]) if rows else 0

    separator = max(SEPARATORS, key=score_and_width)
    score, width = score_and_width(separator)
    # The cells of a single column may hold commas without quotes.
    return _NO_SEPARATOR if score and width == 1 else separator


def _separator_by_width(text: str, columns: Columns | None) -> str:
    """The first separator that gives the early rows one width, with room for `columns`."""
    needed = needed_width(columns)
    widths = {mark: set(map(len, _first_rows(text, mark))) or {0} for mark in "\t,;|"}
    for mark, row_widths in widths.items():
        if len(row_widths) == 1 and min(row_widths) >= max(needed, 2):
            return mark
    return _NO_SEPARATOR if needed == 1 else max(widths, key=lambda mark: min(widths[mark]))


def _check_single_column(table: Table, text: str) -> None:
    """Refuse a one-word header above rows that plainly have several cells."""
    lines = ["".join(row.cells.values()) for row in table.rows]
    for mark in SEPARATORS:
        unquoted = '"' not in text and len(lines) > 1
        if unquoted and all(re.search(rf"{re.escape(mark)}[^\s\d]", line) for line in lines):
            raise ValueError(
                f"{table.origin}, {table.rows[0].where}: the header has one column, but every row "
                f"holds {mark!r}. Name all columns (and pass columns= if the names are unusual), "
                "or put quotes around the cells."
            )


def _first_rows(text: str, separator: str) -> list[list[str]]:
    rows = []
    with suppress(csv.Error):  # The full reading reports it, with its row.
        reader = csv.reader(io.StringIO(text[:200_000]), delimiter=separator, skipinitialspace=True)
        for cells in islice((row for row in reader if "".join(row).strip()), HEADER_SEARCH_ROWS):
            rows.append(cells)
    return rows


def _rows(
    origin: str, text: str, separator: str, *, quoted: bool = True
) -> Iterator[tuple[str, list[str]]]:
    if quoted and '" ' in text:
        text = _unpad(text, separator)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    where = "row 1"
    try:
        for row, cells in enumerate(reader, 2):
            yield where, [cell.strip() for cell in cells]
            line = reader.line_num + 1
            where = f"row {row}" if row == line else f"row {row} (line {line})"
    except csv.Error as error:
        cause = (
            limits.TOO_LONG
            if "limit" in str(error)
            else "a quoted cell is not closed, or goes on after its closing quote. "
            'Put quotes around the whole cell and double those inside it ("").'
        )
        raise ValueError(f"{origin}, {where}: {cause}") from None


def _unpad(text: str, separator: str) -> str:
    """Remove spaces after closing quotes, which the strict reader would refuse."""
    mark = re.escape(separator)
    return re.sub(rf'(?:^|(?<={mark})) *+("(?:[^"]++|"")*+") *+', r"\1", text, flags=re.MULTILINE)


@contextmanager
def _cell_limit() -> Iterator[None]:
    """The csv module's limit is global, and lower than ours."""
    before = csv.field_size_limit(limits.MAX_CELL_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)
