"""Finished pieces of work on disk, under a digest of everything that went into them."""

from __future__ import annotations

import hashlib
import os
import uuid
from pathlib import Path

import numpy as np
import safetensors.numpy

from lens_probes.engine.runner import Arrays


class Store:
    """One file a piece: a SHA-256 of the rest, then safetensors. Several runs may share a folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> Arrays | None:
        """The piece, or None if it is missing or damaged."""
        try:
            with (self.folder / f"{key}.piece").open("rb") as file:
                seal, body = file.read(32), file.read()
        except OSError:
            return None
        return safetensors.numpy.load(body) if seal == _seal(key, body) else None

    def put(self, key: str, arrays: Arrays) -> None:
        """Write the piece whole or not at all."""
        body = safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()})
        draft = self.folder / f"{key}.{uuid.uuid4().hex}.tmp"
        try:
            with draft.open("wb") as file:
                file.writelines([_seal(key, body), body])
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.folder / f"{key}.piece")
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write to the cache {self.folder}: {error.strerror}. "
                "Finished pieces are kept: make room and run again.",
            ) from error
        finally:
            draft.unlink(missing_ok=True)


def _seal(key: str, body: bytes) -> bytes:
    seal = hashlib.sha256(key.encode())
    seal.update(body)
    return seal.digest()
