"""Read a file of any supported kind into a table."""

from __future__ import annotations

import io
from dataclasses import replace
from pathlib import Path

from lens_probes.data import limits
from lens_probes.data.columns import Columns, header_score
from lens_probes.data.files.decoding import read_bytes, read_text, unpacked_name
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


def suffix_of(path: Path) -> str:
    """The ending that says what a file holds: `.csv` for both `a.CSV` and `a.csv.gz`."""
    return unpacked_name(path).suffix.lower()


def read_table(
    path: Path,
    *,
    split: str | None = None,
    columns: Columns | None = None,
    encoding: str | None = None,
    header: bool = True,
) -> Table:
    """Read by the file's ending. `columns` only helps to find the header and the separator."""
    suffix = suffix_of(path)
    if suffix and suffix not in SUFFIXES:
        raise ValueError(f"{path}: cannot read {suffix} files. Use one of {', '.join(SUFFIXES)}.")
    if suffix in _WORKBOOK:
        return read_workbook(path, split, columns, header)
    if split is not None and suffix not in _JSON:
        raise ValueError(f"{path} has no splits. Leave out split={split!r}.")
    if suffix == ".parquet":
        if not header:
            raise ValueError(f"{path} names its columns. Leave out header=False.")
        return _read_parquet(path)
    text, warnings = read_text(path, encoding)
    if suffix in _JSON:
        table = read_json(str(path), text, split, columns, header)
    elif suffix in _DELIMITED or (_starts_with_header(text, columns) if header else columns):
        table = read_delimited(str(path), text, columns, header)
    else:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        table = Table(str(path), [Row(f"line {n}", {"prompt": line}) for n, line in lines if line])
    return replace(table, warnings=warnings + table.warnings) if warnings else table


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
        with pq.ParquetFile(io.BytesIO(read_bytes(path))) as file:
            metadata = file.metadata
            unpacked = sum(
                metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)
            )
            limits.check_size(path, unpacked, limits.MAX_UNPACKED_BYTES, "bytes when unpacked")
            limits.check_size(
                path, metadata.num_rows * metadata.num_columns, limits.MAX_CELLS, "cells"
            )
            # A repeated value is stored once, so the stated size can be far too low.
            records, unpacked = [], 0
            for batch in file.iter_batches(batch_size=128):
                unpacked += batch.nbytes
                limits.check_size(path, unpacked, limits.MAX_UNPACKED_BYTES, "bytes or more")
                records += batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error
    return numbered(str(path), records)
