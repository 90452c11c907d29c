"""Notice when memory runs out, and keep freed memory at hand on a CPU."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_CEILING = 2**25  # glibc raises the mmap threshold to this by itself, and the trim one to twice it.


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has an exception of its own for CUDA only."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return "out of memory" in str(error) or "can't allocate memory" in str(error)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Otherwise glibc pages most activations in anew, which costs a CPU 10 to 30 % of its time.

    Afterwards the thresholds stand where glibc's own adjustment ends. A user's settings are kept.
    """
    tuned = any(name.startswith(("MALLOC_M", "MALLOC_T", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _CEILING)
    mallopt(_TRIM_THRESHOLD, 16 * _CEILING)
    try:
        yield
    finally:
        mallopt(_TRIM_THRESHOLD, 2 * _CEILING)
