"""Finished pieces of work on disk, under a digest of everything that went into them."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from lens_probes.data.example import Task
from lens_probes.engine.runner import Arrays


class NoDigest(TypeError):
    """A user's function may depend on anything at all, so no key can stand for it."""


def digest(value: Any) -> str:
    """A key that differs whenever the value does."""
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        parts = [str(value.dtype), str(value.shape), hashlib.sha256(raw.data).hexdigest()]
    elif isinstance(value, np.ndarray):
        return digest(torch.tensor(value))
    elif isinstance(value, Task):
        parts = [value.fingerprint]
    elif value is None or isinstance(value, str | int | float | np.generic):
        parts = [repr(value)]
    elif is_dataclass(value) and not isinstance(value, type):
        parts = [digest(getattr(value, field.name)) for field in fields(value) if field.compare]
    elif isinstance(value, Mapping):
        parts = sorted(digest(pair) for pair in value.items())
    elif isinstance(value, list | tuple):
        parts = [repr(part) if type(part) is int else digest(part) for part in value]
    else:
        raise NoDigest(f"{getattr(value, '__name__', type(value).__name__)} is your own code")
    return hashlib.sha256(repr((type(value).__name__, parts)).encode()).hexdigest()


@cache
def code_digest() -> str:
    """Stands for the code that computes, so that an upgrade never meets a stale piece."""
    from importlib.metadata import version

    package = Path(__file__).parents[1]
    rooms = ("data", "models", "engine", "jobs", "interventions", "readouts", "studies")
    sources = [
        path.read_text("utf-8") for room in rooms for path in sorted((package / room).rglob("*.py"))
    ]
    return digest(
        [sources, [version(name) for name in ("torch", "transformers", "transformer-lens")]]
    )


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
