"""Time, peak memory, and the machine's matrix-multiply rate."""

from __future__ import annotations

import ctypes
import gc
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

import lens_probes as lp

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, order=True)
class Timing:
    output: Any = field(compare=False)
    seconds: float
    peak_gb: float  # Of the whole process, model included. Linux only.


def timed(function: Callable[[], Any]) -> Timing:
    gc.collect()
    with suppress(OSError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = time.perf_counter()
    with torch.no_grad():
        output = function()
    return Timing(output, time.perf_counter() - start, peak_gb())


def peak_gb() -> float:
    """The most memory that this process has held. Linux only."""
    with suppress(OSError):
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    return float("nan")


def race(*functions: Callable[[], Any], rounds: int) -> list[Timing]:
    """Each function's best time. They take turns, since a shared machine's speed drifts."""
    timings = zip(*([timed(own) for own in functions] for _ in range(rounds)), strict=True)
    return [min(own) for own in timings]


@cache
def peak_rate() -> float:
    """Operations a second in a large float32 product: the best of 20."""
    left, right = torch.randn(2048, 2048), torch.randn(2048, 2048)
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        left @ right
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds)


def report(
    name: str,
    ours: Timing,
    theirs: Timing,
    *,
    scale: float = 1,
    note: str = "",
) -> None:
    """Print one row of the table. `scale` extends a baseline that was timed on a sample."""
    baseline = theirs.seconds * scale
    cells = [name, f"{ours.seconds:.1f}", f"{baseline:.1f}", f"{baseline / ours.seconds:.2f}×"]
    print(
        "|",
        " | ".join([*cells, f"{ours.peak_gb:.2f} / {theirs.peak_gb:.2f}", note]),
        "|",
        flush=True,
    )


def load(name: str, **options: Any) -> Any:
    """The model, with its first-use checks done and its weights paged in."""
    model = lp.load_model(name, **options)
    lp.sweep_heads(model, ["One two", "One three"], heads=["0.0", "0.1"], screen=1)
    return model
