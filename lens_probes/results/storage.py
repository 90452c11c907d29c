"""Folders of Parquet and JSON, with a format version. Nothing here loads a pickle."""

from __future__ import annotations

import hashlib
import io
import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

FORMAT = 1


def write(folder: Path, header: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> Path:
    files = {f"{name}.parquet": table.to_parquet(index=False) for name, table in tables.items()}
    return write_files(folder, "result.json", header, files)


def read(folder: Path) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    header, files = read_files(folder, "result.json", ("kind", "meta", "findings", "warnings"))
    if "rows.parquet" not in files:
        raise ValueError(f"{folder / 'result.json'} is damaged: it lists no rows.parquet.")
    tables = {
        name.removesuffix(".parquet"): pd.read_parquet(io.BytesIO(body))
        for name, body in files.items()
    }
    for table in tables.values():
        for column in table.columns[table.dtypes == "object"]:
            # Parquet gives lists back as arrays.
            table[column] = (
                table[column]
                .map(lambda cell: cell.tolist() if hasattr(cell, "tolist") else cell)
                .astype(object)
            )
    return header, tables


def write_files(
    folder: Path, index: str, header: Mapping[str, Any], files: Mapping[str, bytes]
) -> Path:
    """Write files and an index of their checksums. Nothing is replaced until all are on disk."""
    folder.mkdir(parents=True, exist_ok=True)
    sums = {name: hashlib.sha256(body).hexdigest() for name, body in files.items()}
    text = json.dumps({"format": FORMAT, **header, "files": sums}, indent=1, default=_plain)
    drafts = {name: folder / f".{uuid.uuid4().hex}.tmp" for name in (*files, index)}
    try:
        for name, body in {**files, index: text.encode()}.items():
            drafts[name].write_bytes(body)
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return folder


def read_files(
    folder: Path, index: str, required: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    path = folder / index
    if not path.is_file():
        raise FileNotFoundError(f"Nothing saved is in {folder}: it has no {index}.")
    try:
        header = json.loads(path.read_bytes())
        newer = header["format"] > FORMAT
        sums = {} if newer else dict(header["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from error
    if newer:
        raise ValueError(
            f"{folder} has format {header['format']}, and this version reads up to {FORMAT}. "
            "Upgrade lens_probes."
        )
    if missing := [key for key in required if key not in header]:
        raise ValueError(f"{path} is damaged: it lacks {missing}.")
    files = {}
    for name, expected in sums.items():
        file = folder / Path(name).name
        files[name] = file.read_bytes() if file.is_file() else b""
        if hashlib.sha256(files[name]).hexdigest() != expected:
            raise ValueError(f"{file} is missing or damaged: it is not what was saved.")
    return header, files


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
