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
# Accented Latin letters, typographic signs and the byte-order mark. Text in another encoding almost
# never holds their UTF-8 bytes by chance, as German „Fuß“ does those of an N'Ko letter.
_SURELY_UTF8 = re.compile("[\x80-\u017f\u2000-\u20ff\ufeff]")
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
        text, assumed = (data.decode(encoding), None) if encoding else decode(data)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown. Try 'utf-8' or 'cp1251'.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid {encoding}: {error}.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error} Or name its encoding: encoding=...") from None
    warnings = () if assumed is None else (_assumption(path, text, assumed),)
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not text. Save it as UTF-8.")
    text = re.sub("\r\r\n|\r\n?", "\n", text)
    # Files that were joined end to end have a mark at the start of later lines too.
    return Decoded(text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a"), warnings)


def decode(data: bytes) -> tuple[str, str | None]:
    """The text, and the encoding that was assumed if it is not Unicode."""
    # The library takes some short UTF-8 files, and all damaged ones, for Windows-1252.
    if b"\0" not in data:
        try:
            return data.decode("utf-8-sig"), None
        except UnicodeDecodeError as error:
            _refuse_damaged_utf8(data, error)
    # The threshold is one that no text reaches: odd symbols are no reason to refuse a file.
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100).best()
    if match is None:
        raise ValueError("it is neither Unicode nor cp1252. Save it as UTF-8.")
    return str(match), None if match.encoding.startswith("utf") else match.encoding


def _refuse_damaged_utf8(data: bytes, error: UnicodeDecodeError) -> None:
    """Read in any other encoding, every good character of such a file would be garbled."""
    text = data.decode("utf-8", "replace")
    n_bad = text.count("\ufffd")
    n_good = len(text) - len(text.encode("ascii", "ignore")) - n_bad
    if n_good > n_bad or _SURELY_UTF8.search(text):
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise ValueError(
            f"it is UTF-8, but the bytes {error.object[error.start : error.end]!r} in line {line} "
            "are not. It is damaged or mixes encodings. Mend that line, and save it as UTF-8."
        ) from None


def _assumption(path: Path, text: str, encoding: str) -> str:
    words = [word[0] for word in islice(_NON_ASCII_WORD.finditer(text), 3)]
    return (
        f"{path.name} is not valid Unicode, so it was read as {encoding}, which gives {words}. If "
        "that is garbled, name the encoding, such as encoding='mac_roman' or 'cp1251'. If it is "
        f"right, pass encoding={encoding!r}."
    )
