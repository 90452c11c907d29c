"""From a study file's bytes to its tables, within limits that keep a bad file from taking long."""

from __future__ import annotations

import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import charset_normalizer

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]

_TOO_DEEP = f"Tables, lists or dotted keys are nested more than {MAX_DEPTH} deep, the limit."
_BACKSLASH = (
    "Between double quotes a backslash starts an escape. Write a Windows path with forward "
    "slashes, or between single quotes, as in 'data\\new.csv'."
)
# TOML's four kinds of string, and its comments. One that is never closed matches as far as it goes.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'''
    r"""|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|\#[^\n]*+""",
    re.DOTALL,
)
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[\w \t-]++){{{MAX_DEPTH}}}")


def read_text(path: Path) -> str:
    """The file's text, with every line ending as a newline."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no study file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"The file is larger than the limit of {MAX_BYTES // 2**20} MB. "
            "Put the examples in files of their own."
        )
    return re.sub(r"\r\n?", "\n", _decode(path.read_bytes()))


def parse(text: str) -> dict[str, Any]:
    # The parser's memory grows with the square of a dotted key's length, so look for one first.
    if _LONG_DOTTED_KEY.search(_STRING_OR_COMMENT.sub("_", text)):
        raise ValueError(_TOO_DEEP)
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        if line and "\\" in text.split("\n")[int(line[1]) - 1]:
            raise ValueError(f"{error}. {_BACKSLASH}") from error
        raise
    _check_depth(tables)
    return tables


def locate(name: str, home: Path) -> Path:
    """The path that `name` stands for in a study file in the folder `home`. It may not exist."""
    if re.search(r"[\b\t\n\f\r]", name):
        raise ValueError(f"{name!r:.80} is neither a name nor a path. {_BACKSLASH}")
    as_written = home / name
    if os.path.exists(as_written):
        return as_written
    return home / os.path.expanduser(name.replace("\\", "/"))


def _decode(data: bytes) -> str:
    # TOML is defined as UTF-8, so a file that is valid as such is never taken for anything else.
    # Left to guess, the library reads a short file with "ΔP" in it as Windows-1252.
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    # Without preemptive_behaviour=False, a task's `encoding = …` would count as the file's.
    match = charset_normalizer.from_bytes(
        data, cp_isolation=ENCODINGS, threshold=0.5, preemptive_behaviour=False
    ).best()
    if match is None:
        raise ValueError("This is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, depth + 1)
