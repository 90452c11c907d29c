"""Excel workbooks, with each cell read as the sheet shows it."""

from __future__ import annotations

import datetime
import io
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

from lens_probes.data import limits
from lens_probes.data.cells import Numeral, Unclear, is_empty
from lens_probes.data.columns import Columns
from lens_probes.data.files.decoding import read_bytes
from lens_probes.data.files.table import Grid, Table, find_header, from_grid

_PLAIN_FORMAT = re.compile(r"(?P<group>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?")
_CELL_REFERENCE = re.compile(r"[A-Za-z]\$?\d")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, SyntaxError, TypeError)


def read_workbook(path: Path, sheet: str | None, columns: Columns | None, header: bool) -> Table:
    """The named sheet, or the only visible one that holds a table."""
    data = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        limits.check_size(path, unpacked, limits.MAX_UNPACKED_BYTES, "bytes when unpacked")
        grids = _grids(path, data, sheet)
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is not a readable .xlsx workbook ({error}). It is damaged, encrypted or of "
            "another format. Save it again as .xlsx or .csv."
        ) from error
    names = [name for name, grid in grids.items() if grid]
    if header:
        names = [name for name in names if find_header(grids[name], columns)[0]]
    if len(names) > 1:
        raise ValueError(f"{path} has tables on the sheets {names}. Choose: split={names[0]!r}.")
    name = names[0] if names else max(grids, key=lambda name: len(grids[name]), default="")
    return from_grid(f"{path}, sheet {name!r}", grids.get(name, []), columns, header)


def _grids(path: Path, data: bytes, wanted: str | None) -> dict[str, Grid]:
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # About styles and extensions that it skips.
        # One view has the formulas' saved results, the other the formulas.
        results = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
        if wanted is not None and wanted not in results.sheetnames:
            raise ValueError(f"{path} has no sheet {wanted!r}. Choose from {results.sheetnames}.")
        return {
            sheet.title: _grid(path, sheet, formulas[sheet.title])
            for sheet in results.worksheets
            if sheet.title == wanted or (wanted is None and sheet.sheet_state == "visible")
        }


def _grid(path: Path, results: Any, formulas: Any) -> Grid:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # The size that a file states is often wrong.
    grid, count = [], 0
    for number, pair in enumerate(zip(results.rows, formulas.rows, strict=True), 1):
        count += len(pair[0]) + 1
        limits.check_size(path, count, limits.MAX_CELLS, "cells or more")
        cells = [_shown(cell, formula) for cell, formula in zip(*pair, strict=True)]
        if not all(map(is_empty, cells)):
            grid.append((f"row {number}", cells))
    return grid


def _shown(cell: Any, formula: Any) -> Any:
    value = cell.value
    if value is None and formula.data_type == "f" and cell.data_type != "str":
        # Programs store any text that starts with "=" as a formula, and compute nothing.
        text = str(formula.value)
        if not isinstance(formula.value, str) or _CELL_REFERENCE.search(text):
            return Unclear(text, "is a formula without a saved result")
        return text
    if cell.data_type == "e":
        return Unclear(str(value), "is a spreadsheet error")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Unclear(str(value), "is stored as a date or time, so its spelling is lost")
    if isinstance(value, str):
        return value.replace("_x000D_", "").replace("\r\n", "\n").strip()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _number(value, cell.number_format)
    return value


def _number(value: float, number_format: str) -> Any:
    if number_format in ("General", "@"):
        return value if isinstance(value, int) else Numeral(f"{value:.15g}")
    match = _PLAIN_FORMAT.fullmatch(number_format)
    if not match:
        return Unclear(str(value), f"is a number shown in the format {number_format!r}")
    decimals = len(match["decimals"] or "")
    width = len(match["whole"]) + (decimals + 1 if decimals else 0)
    group, kind = "," if match["group"] else "", "%" if match["percent"] else "f"
    return f"{value:0{width}{group}.{decimals}{kind}}"
