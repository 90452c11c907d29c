"""Compute pieces on a Dask cluster. Dask schedules and retries; each worker loads the model once."""

from __future__ import annotations

import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from lens_probes.data.items import Item
from lens_probes.engine.plan import load_for
from lens_probes.engine.runner import Arrays, Condition, Runner
from lens_probes.models import user_hooks
from lens_probes.models.loading import load_model, recipe

_lock = threading.Lock()  # Hooks belong to the model, so a worker's threads take turns with it.
_loaded: dict[str, Runner] = {}


class Piece(NamedTuple):
    """One batch of items under some of the conditions, both by index. The clean run leads."""

    items: list[int]
    conditions: list[int]


@dataclass(frozen=True)
class _Job:
    """What all pieces of one measurement have in common. A worker gets it once."""

    measurement: Callable[..., Arrays]
    conditions: Sequence[Condition]
    settings: Mapping[str, Any]
    loading: dict[str, Any]
    checksum: str
    run_options: dict[str, Any]


def scatter(
    runner: Runner,
    measurement: Callable[..., Arrays],
    items: Sequence[Item],
    conditions: Sequence[Condition],
    pieces: Mapping[int, Piece],
    settings: Mapping[str, Any],
) -> Iterator[tuple[int, Arrays]]:
    """Yield each piece's number and arrays as it finishes."""
    from distributed import as_completed

    if own_code := user_hooks.own_code(runner.net):
        raise ValueError(
            f"The workers' models would lack the hooks on yours ({own_code[0]}). Pass them as "
            "interventions."
        )
    client = runner.client
    run_options = {
        "bos": runner.bos,
        "chat_options": runner.chat_options,
        "fast": runner.fast,
        "batch_tokens": runner.budget,
    }
    job = _Job(measurement, conditions, settings, recipe(runner.net), runner.checksum, run_options)
    # A task rather than scattered data, so that the scheduler can make it again if a worker dies.
    shared_job = client.submit(_Parcel.open, _Parcel(job), pure=False)
    # Dask queues tasks only past two a thread. Until then it would heap them all on the worker
    # that holds the job, so the first tasks each name a preferred worker.
    threads = client.nthreads()
    preferred = islice(cycle(threads), 2 * sum(threads.values()))
    run_id, futures = uuid.uuid4().hex, {}
    for number, piece in pieces.items():
        worker = next(preferred, None)
        future = client.submit(
            _work,
            shared_job,
            _Parcel([items[index] for index in piece.items]),
            piece.conditions,
            key=f"piece-{run_id}-{number}",
            workers=worker,
            allow_other_workers=worker is not None,
        )
        futures[future] = number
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


def _work(shared_job: _Parcel, items: _Parcel, condition_indices: list[int]) -> Arrays:
    """Runs on a worker."""
    job: _Job = shared_job.content
    with _lock:
        first_runner = _runner_for(job)
        runner = Runner(first_runner.net.model, **job.run_options)
        runner.memo, runner.silent = first_runner.memo, True
        plans = runner.plans([job.conditions[index] for index in condition_indices])
        load_for(plans, items.content)
        return job.measurement(runner, items.content, plans, **job.settings)


def _runner_for(job: _Job) -> Runner:
    """Load the model unless this worker holds it already, and make sure that it is the caller's."""
    if job.checksum not in _loaded:
        _loaded.clear()
        runner = Runner(load_model(**job.loading), **job.run_options)
        if runner.checksum != job.checksum:
            raise ValueError(
                f"The workers loaded {job.loading['name_or_folder']}, but your model differs from "
                "it. Load yours with lens_probes.load_model, and pass changes as interventions."
            )
        _loaded[job.checksum] = runner
    return _loaded[job.checksum]
