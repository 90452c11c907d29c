"""What the commands have in common: loading, building interventions, and writing the outcome."""

from __future__ import annotations

import inspect
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import lens_probes as lp
from lens_probes.arguments import one_of
from lens_probes.cli import options as o


@dataclass
class Job:
    """One run of a command. The model loads when it is first needed, after the data."""

    name: str
    loading: dict[str, Any]
    options: dict[str, Any]

    @cached_property
    def model(self) -> Any:
        return lp.load_model(self.name, **self.loading)

    def calibration(self, source: str, samples: int, length: int | None) -> dict[str, Any]:
        text = (
            lp.sample_tokens(self.model, samples=samples, length=length or 64)
            if source == "sampled"
            else source
        )
        return {"calibration": text, "samples": samples, "length": length}

    def pruned(self, methods: Iterable[str], sparsity: str, *calibration: Any) -> dict[str, Any]:
        from lens_probes.interventions.pruning.pruners import as_methods

        level, chosen = (
            sparsity if ":" in sparsity else number(sparsity),
            as_methods(listed(methods)),
        )
        settings = self.calibration(*calibration) if set(chosen) - {"magnitude"} else {}
        return {
            method: lp.prune(self.model, method, sparsity=level, **settings, **self.options)
            for method in chosen
        }


def reporting(command: Callable[..., Mapping[str, Any]]) -> Callable[..., None]:
    """Turn `command(job, ...) -> results` into a command with the shared options and a report."""

    def run(
        model: o.ModelName,
        *,
        out: o.Out = None,
        backend: o.Backend = "bridge",
        device: o.Device = None,
        dtype: o.Dtype = None,
        cache: o.Cache = None,
        workers: o.Workers = None,
        scheduler: o.Scheduler = None,
        **own: Any,
    ) -> None:
        from lens_probes.jobs.workers import cluster

        folder = writable(out or Path("out", command.__name__))
        place = {"device_map": device} if device == "auto" else {"device": device}
        with cluster(workers, scheduler) as client:
            job = Job(
                model,
                {"backend": backend, "dtype": dtype, **place},
                {"cache": cache, "client": client},
            )
            results = command(job, **own)
        write(results, folder, f"lens-probes {command.__name__}: {model}")

    first, *shared, _ = inspect.signature(run, eval_str=True).parameters.values()
    own = list(inspect.signature(command, eval_str=True).parameters.values())[1:]
    run.__signature__ = inspect.Signature([first, *own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {
        parameter.name: parameter.annotation for parameter in (first, *own, *shared)
    }
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


def write(results: Mapping[str, Any], folder: Path, title: str) -> None:
    """The first result goes in the folder itself, and any others in folders under it."""
    from lens_probes.study_files.running import folder_name

    for index, (name, result) in enumerate(results.items()):
        result.save(folder / folder_name(name) if index else folder)
    lp.write_report(
        results,
        folder / "report.html",
        title=title,
        command=shlex.join(["lens-probes", *sys.argv[1:]]),
    )
    show(results, folder)


def show(results: Mapping[str, Any], folder: Path) -> None:
    from lens_probes.results.report import headline
    from lens_probes.results.tables import cell

    for name, result in results.items():
        table = headline(result).drop(
            columns=["low", "high", "delta_low", "delta_high"], errors="ignore"
        )
        print(
            f"\n{name}\n{table.head(16).to_string(index=False, float_format=cell)}",
            *result.findings,
            sep="\n",
        )
    print(f"\nReport: {folder / 'report.html'}")


def writable(folder: Path) -> Path:
    """Fail now rather than after the work."""
    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from error
    return folder


def listed(values: Iterable[str] | None) -> list[Any]:
    """Repeated options and comma-separated ones, as one list."""
    return [
        part.strip()
        for value in values or ()
        for part in ([value] if Path(value).exists() else value.split(","))
        if part.strip()
    ]


def pairs(values: Iterable[str] | None, flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for value in values or ():
        name, equals, rest = value.partition("=")
        if not equals or name in found:
            raise ValueError(f"{flag} {value}: write NAME=VALUE, with each name once.")
        found[name] = rest
    return found


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--sparsity {text} is neither a fraction nor n:m.") from None


def tasks(
    sources: Iterable[str],
    limit: int | None,
    columns: list[str] | None = None,
    template: str | None = None,
    chat: bool = False,
) -> list[Any]:
    roles = pairs(columns, "--column") or None
    return [
        lp.load_task(source, limit=limit, columns=roles, template=unescaped(template), chat=chat)
        for source in listed(sources)
    ]


def unescaped(template: str | None) -> str | None:
    return template and template.replace("\\n", "\n")


def ablation(name: str, site: Any, reference: str | None, loaded: list[Any]) -> Callable[..., Any]:
    one_of("--ablation", name, ("zero", "mean", "layer-mean", "resample"))
    if name in ("zero", "layer-mean"):
        return partial(lp.scale_heads if name == "zero" else lp.layer_mean_heads, site=site)
    own = (
        lp.load_task(reference)
        if reference
        else lp.Task("the examples", (e for task in loaded for e in task))
    )
    return partial(lp.mean_heads if name == "mean" else lp.resample_heads, reference=own, site=site)


def ablated(heads: str | None, *how: Any) -> dict[str, Any]:
    """The condition that --heads asks for, if any. `how` is as in `ablation`."""
    return {heads: ablation(*how)(listed([heads]))} if heads else {}
