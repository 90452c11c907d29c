"""Compute pieces on a Dask cluster. Dask schedules and retries; each worker loads the model once."""

from __future__ import annotations

import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import torch

from lens_probes.data.tokens import Item
from lens_probes.engine.runner import Arrays, Condition, Runner
from lens_probes.models import user_hooks
from lens_probes.models.loading import load_model, recipe

_lock = threading.Lock()  # Hooks belong to the model, so a worker's threads take turns with it.
_loaded: dict[str, Runner] = {}


def scatter(
    runner: Runner,
    measurement: Callable[..., Arrays],
    items: Sequence[Item],
    conditions: Sequence[Condition],
    pieces: Mapping[int, tuple[list[int], list[int]]],
    settings: Mapping[str, Any],
) -> Iterator[tuple[int, Arrays]]:
    """Yield the pieces as they finish. Each names its items and its conditions by index."""
    from distributed import as_completed

    if user_hooks.attached(runner.net) or user_hooks.torch_hooks(runner.net):
        raise ValueError(
            "The workers' models would lack the hooks on yours. Pass them as interventions."
        )
    client = runner.client
    setup = (recipe(runner.net), runner.checksum, runner.bos, runner.fast, runner.budget)
    # A task rather than scattered data, so that the scheduler can make it again if a worker dies.
    shared = client.submit(_Parcel.open, _Parcel((setup, conditions, settings)), pure=False)
    run_id = uuid.uuid4().hex
    # Dask queues tasks only past two a thread. Until then it would heap them all on the worker
    # that holds `shared`, so those get a hint.
    threads = client.nthreads()
    hints = islice(cycle(threads), 2 * sum(threads.values()))
    futures = {
        client.submit(
            _work,
            measurement,
            shared,
            _Parcel([items[i] for i in batch]),
            run,
            key=f"piece-{run_id}-{number}",
            **({"workers": hint, "allow_other_workers": True} if (hint := next(hints, "")) else {}),
        ): number
        for number, (batch, run) in pieces.items()
    }
    try:
        for future in as_completed(list(futures), loop=client.loop):
            yield futures.pop(future), future.result()
    finally:
        client.cancel(list(futures))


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


class _Parcel:
    """Keeps Dask from looking inside a value for tasks."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def open(self) -> _Parcel:
        return self


def _work(
    measurement: Callable[..., Arrays], shared: _Parcel, items: _Parcel, run: list[int]
) -> Arrays:
    (loading, checksum, bos, fast, budget), conditions, settings = shared.content
    with _lock:
        if checksum not in _loaded:
            _loaded.clear()
            fresh = Runner(load_model(**loading), bos=bos)
            if fresh.checksum != checksum:
                raise ValueError(
                    f"The workers loaded {loading['name_or_folder']}, but your model differs from "
                    "it. Load yours with lens_probes.load_model, and pass changes as interventions."
                )
            _loaded[checksum] = fresh
        runner = Runner(_loaded[checksum].net.model, bos=bos, fast=fast, batch_tokens=budget)
        runner.memo, runner.silent = _loaded[checksum].memo, True
        return measurement(
            runner, items.content, runner.plans([conditions[c] for c in run]), **settings
        )
