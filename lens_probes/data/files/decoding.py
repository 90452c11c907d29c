"""From a file's bytes to its text."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from lens_probes.data import limits

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BINARY = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or give it the ending .xlsx",
    b"\x1f\x8b": "compressed. Unpack it",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as .xlsx or .csv",
    b"%PDF-": "a PDF. Save its content as .csv or .txt",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
# Western text has no long runs of accented letters, and no typographic signs inside words.
_OTHER_CODE_PAGE = re.compile(rb"[\xc0-\xff]{4}|[a-z][\x83\x86-\x89\x8a\x8c\x8e\x9f\xa1-\xac][a-z]")


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, without byte-order mark and with every line ending as a newline.

    UTF-8, UTF-16, UTF-32 and Windows-1252 are recognised. Anything else needs `encoding`.
    """
    limits.check_size(path, path.stat().st_size, limits.MAX_FILE_BYTES, "bytes")
    data = path.read_bytes()
    for start, kind in _BINARY.items():
        if data.startswith(start):
            raise ValueError(f"{path} is not plain text: it is {kind}.")
    known = encoding or _unicode_encoding(data)
    try:
        text = data.decode(known or "utf-8")
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown. Try 'utf-8' or 'cp1251'.") from None
    except UnicodeDecodeError as error:
        if known or not _is_windows_1252(data):
            line = data[: error.start].decode(known or "utf-8", "replace").count("\n") + 1
            raise ValueError(
                f"{path}, line {line}: the bytes {data[error.start : error.end]!r} are not valid "
                f"{known or 'UTF-8'}. The file is damaged, mixes encodings or uses another one. "
                "Save it as UTF-8, or pass encoding=."
            ) from None
        text = data.decode("cp1252")
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not text. Save it as UTF-8.")
    # Files that were joined end to end have a mark at the start of later lines too.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _unicode_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[:2000:2].count(0), data[1:2000:2].count(0)
    if max(even, odd) > len(data[:2000]) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_windows_1252(data: bytes) -> bool:
    """Whether bytes that are not UTF-8 look like Western text throughout."""
    partly_utf8 = not data.decode("utf-8", "ignore").isascii()
    undefined = "\ufffd" in data.decode("cp1252", "replace")
    return not (partly_utf8 or undefined or _OTHER_CODE_PAGE.search(data))
