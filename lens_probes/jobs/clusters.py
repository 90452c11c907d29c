"""Start a Dask cluster on this machine, or connect to a running one."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def cluster(workers: int | None = None, scheduler: str | None = None) -> Iterator[Any]:
    """A client of a scheduler, or of new workers on loopback (one per GPU, if any); or None."""
    if workers is not None and scheduler is not None:
        raise ValueError("Give a number of workers or a scheduler's address, not both.")
    if workers is None and scheduler is None:
        yield None
        return
    try:
        import dask
        from distributed import Client, Nanny, Scheduler, SpecCluster
    except ImportError as error:
        raise ImportError(
            "Workers need Dask: install lens_probes with its extra [dask]."
        ) from error
    if workers is None:
        with Client(scheduler) as client:
            yield client
        return
    specs = {
        number: {
            "cls": Nanny,
            "options": {
                "host": "127.0.0.1",
                "nthreads": 1,
                "memory_limit": 0,
                "env": env,
                "dashboard_address": "127.0.0.1:0",
                "silence_logs": logging.ERROR,
            },
        }
        for number, env in enumerate(_environments(workers))
    }
    options = {
        "host": "127.0.0.1",
        "port": 0,
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
    }
    settings = {
        # The default gives every worker one thread for its arithmetic, whatever we ask.
        "distributed.nanny.pre-spawn-environ": {},
        "distributed.worker.profile.enabled": False,  # It feeds the dashboard, which is off.
    }
    with (
        dask.config.set(settings),
        SpecCluster(
            specs, {"cls": Scheduler, "options": options}, silence_logs=logging.ERROR
        ) as local,
        Client(local) as client,
    ):
        # A worker imports the user's script, and with it torch, before its environment is set.
        client.register_worker_callbacks(_limit_threads)
        yield client


def _limit_threads() -> None:
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def _environments(workers: int) -> list[dict[str, str]]:
    gpus = torch.cuda.device_count()
    if workers < 1 or 0 < gpus < workers:
        raise ValueError(
            f"Cannot start {workers} workers: ask for at least 1, and at most one per GPU."
        )
    threads = str(max(1, torch.get_num_threads() // workers))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    return [
        {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        | ({"CUDA_VISIBLE_DEVICES": visible[number]} if gpus else {})
        for number in range(workers)
    ]
