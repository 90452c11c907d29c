"""Keys for the cache. Only plain values and the package's own get one."""

from __future__ import annotations

import hashlib
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lens_probes.data.example import Task
from lens_probes.models.checksum import tensor_hash

_SCALARS = (type(None), bool, int, float, str)


class NoDigest(TypeError):
    """A user's own code may depend on anything at all, so no key can stand for it."""


def digest(value: Any) -> str:
    """A key that differs whenever the value does."""
    return hashlib.sha256(repr((type(value).__name__, _contents(value))).encode()).hexdigest()


@cache
def code_digest() -> str:
    """Stands for all of the package's code, so that an upgrade never meets a stale piece."""
    package = Path(__file__).parents[1]
    sources = [path.read_text("utf-8") for path in sorted(package.rglob("*.py"))]
    versions = [version(name) for name in ("torch", "transformers", "transformer-lens")]
    return digest([sources, versions])


def _contents(value: Any) -> list[str]:
    # Types are compared exactly: a user's subclass of a tuple or a dataclass can carry code.
    kind = type(value)
    is_ours = kind.__module__.startswith("lens_probes.")
    if kind in _SCALARS or isinstance(value, np.generic):
        return [repr(value)]
    if kind in (torch.Tensor, torch.nn.Parameter):
        return [tensor_hash(value)]
    if kind is np.ndarray:
        return [tensor_hash(torch.tensor(value))]
    if kind is dict:
        return sorted(digest(pair) for pair in value.items())
    if kind in (list, tuple) or (is_ours and isinstance(value, tuple)):
        return [repr(entry) if type(entry) is int else digest(entry) for entry in value]
    if kind is Task:
        return [value.fingerprint]
    if is_ours and is_dataclass(value):
        return [digest(getattr(value, field.name)) for field in fields(value) if field.compare]
    raise NoDigest(f"{getattr(value, '__name__', kind.__name__)} is your own code")
