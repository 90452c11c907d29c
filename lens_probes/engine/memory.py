"""Keep the C library from handing memory back to the system between one block and the next."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_CEILING = 2**25  # glibc raises the mmap threshold to this by itself, and the trim one to twice it.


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
