"""From a file to its bytes, and from bytes to text."""

from __future__ import annotations

import gzip
import re
import zlib
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from lens_probes.data import limits

_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_NON_ASCII_WORD = re.compile(r"[A-Za-z]{0,20}[^\0-\x7f]\w{0,20}")
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or give it the ending .xlsx",
    b"\x1f\x8b": "compressed. Add the ending .gz",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as .xlsx or .csv",
    b"%PDF-": "a PDF. Save its content as .csv or .txt",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


class Decoded(NamedTuple):
    text: str
    warnings: tuple[str, ...] = ()


def unpacked_name(path: Path) -> Path:
    """The path without its ending .gz."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_bytes(path: Path) -> bytes:
    """A file's bytes, unpacked if its name ends in .gz."""
    limits.check_size(path, path.stat().st_size, limits.MAX_FILE_BYTES, "bytes")
    if unpacked_name(path) == path:
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            data = file.read(limits.MAX_UNPACKED_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a readable gzip file: {error}") from error
    limits.check_size(path, len(data), limits.MAX_UNPACKED_BYTES, "bytes or more when unpacked")
    return data


def read_text(path: Path, encoding: str | None = None) -> Decoded:
    """A file's text, without byte-order mark and with every line ending as a newline."""
    data = read_bytes(path)
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise ValueError(f"{path} is not plain text: it is {kind}.")
    try:
        text, warnings = Decoded(data.decode(encoding)) if encoding else _decode(path, data)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown. Try 'utf-8' or 'cp1251'.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid {encoding}: {error}.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not text. Save it as UTF-8.")
    text = re.sub("\r\r\n|\r\n?", "\n", text)
    # Files that were joined end to end have a mark at the start of later lines too.
    return Decoded(text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a"), warnings)


def _decode(path: Path, data: bytes) -> Decoded:
    # The library's guess takes some short UTF-8 files for Windows-1252, so it only gets the rest.
    as_utf8 = data.decode("utf-8", "ignore")
    if b"\0" not in data and as_utf8.encode() == data:
        return Decoded(as_utf8)
    # The threshold is one that no text reaches: odd symbols are no reason to refuse a file.
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100).best()
    if match is None:
        raise ValueError(f"{path} is neither Unicode nor cp1252. Name its encoding: encoding=...")
    if match.bom or b"\0" in data:
        return Decoded(str(match))
    words = [word[0] for word in islice(_NON_ASCII_WORD.finditer(str(match)), 3)]
    warning = (
        f"{path.name} is not valid Unicode, so it was read as {match.encoding}, which gives "
        f"{words}. If that is garbled, name the encoding, such as encoding='mac_roman' or "
        f"'cp1251'. If it is right, pass encoding={match.encoding!r}."
    )
    return Decoded(str(match), (warning,))
