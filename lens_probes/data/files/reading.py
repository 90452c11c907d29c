"""Read a file of any supported kind into a table."""

from __future__ import annotations

from pathlib import Path

from lens_probes.data import limits
from lens_probes.data.columns import Columns, header_score
from lens_probes.data.files.decoding import read_text
from lens_probes.data.files.delimited import SEPARATORS, read_delimited
from lens_probes.data.files.json_files import read_json
from lens_probes.data.files.table import Row, Table, numbered
from lens_probes.data.files.workbook import read_workbook

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON = (".json", ".jsonl", ".ndjson")
_WORKBOOK = (".xlsx", ".xlsm")
_PLAIN = (".txt", ".text")
TABLE_SUFFIXES = (*_DELIMITED, *_JSON, *_WORKBOOK, ".parquet")
SUFFIXES = (*TABLE_SUFFIXES, *_PLAIN)


def read_table(
    path: Path,
    *,
    split: str | None = None,
    columns: Columns | None = None,
    encoding: str | None = None,
) -> Table:
    """Read by the file's ending. `columns` only helps to find the header."""
    suffix = path.suffix.lower()
    if suffix and suffix not in SUFFIXES:
        raise ValueError(f"{path}: cannot read {suffix} files. Use one of {', '.join(SUFFIXES)}.")
    limits.check_size(path, path.stat().st_size, limits.MAX_FILE_BYTES, "bytes")
    if suffix in _WORKBOOK:
        return read_workbook(path, split, columns)
    if suffix in _JSON:
        return read_json(str(path), read_text(path, encoding), split, columns)
    if split is not None:
        raise ValueError(f"{path} has no splits. Leave out split={split!r}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    text = read_text(path, encoding)
    if suffix in _DELIMITED or _starts_with_header(text, columns):
        return read_delimited(str(path), text, columns)
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return Table(str(path), [Row(f"line {n}", {"prompt": line}) for n, line in lines if line])


def _starts_with_header(text: str, columns: Columns | None) -> bool:
    """Excel's "Unicode Text" is a table with the ending .txt."""
    first = text.lstrip()[:10_000].partition("\n")[0]
    return any(
        header_score(first.split(mark), columns) >= (1 if mark == "\t" else 2)
        for mark in SEPARATORS
        if mark in first
    )


def _read_parquet(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            about = file.metadata
            unpacked = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
            limits.check_size(path, unpacked, limits.MAX_UNPACKED_BYTES, "bytes when unpacked")
            limits.check_size(path, about.num_rows * about.num_columns, limits.MAX_CELLS, "cells")
            # A repeated value is stored once, so the stated size can be far too low.
            records, unpacked = [], 0
            for batch in file.iter_batches(batch_size=128):
                unpacked += batch.nbytes
                limits.check_size(path, unpacked, limits.MAX_UNPACKED_BYTES, "bytes or more")
                records += batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error
    return numbered(str(path), records)
