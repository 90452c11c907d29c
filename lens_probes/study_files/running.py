"""Run a study file: every analysis on every model, into one folder with one report."""

from __future__ import annotations

import gc
import inspect
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lens_probes.data.example import Task
from lens_probes.data.named import NAMES
from lens_probes.data.tasks import load_task
from lens_probes.models.loading import load_model, read_config
from lens_probes.models.network import Model
from lens_probes.readouts.probes.fitting import Probes
from lens_probes.results.report import write_report
from lens_probes.results.result import Result, combine
from lens_probes.study_files.reading import (
    ABLATIONS,
    ANALYSES,
    INTERVENTIONS,
    TASK_KEYS,
    Entry,
    read_study,
)


def run_study(
    path: str | Path,
    out: str | Path,
    *,
    models: Sequence[str] = (),
    limit: int | None = None,
    cache: str | Path | None = None,
    client: Any = None,
) -> dict[str, Result]:
    """Run a study file, and write a folder for each analysis and `report.html` to `out`.

    Running it again computes only what is missing or has changed.

    Args:
        models: Run these in place of the file's.
        limit: Use at most this many examples of each task, windows of text and calibration samples.
        cache: Where finished pieces go: `out/cache` unless given.
        client: A `distributed.Client` to compute them.
    """
    study, out = Study(Path(path), models, limit), Path(out)
    options = {"cache": cache or out / "cache", "client": client}
    found: dict[str, dict[str, Result]] = {name: {} for name in study.analyses}
    for label, loading in study.models.items():
        for name, result in study.on(
            load_model(**loading), options, out / folder_name(label)
        ).items():
            found[name][label] = result
        gc.collect()
        torch.cuda.empty_cache()
    results = {name: combine(own) for name, own in found.items()}
    for name, result in results.items():
        result.save(out / folder_name(name))
    flags = "".join(f" --model {name}" for name in models) + (
        "" if limit is None else f" --limit {limit}"
    )
    write_report(
        results,
        out / "report.html",
        title=study.title,
        command=f"lens-probes run {path}{flags}\n\n{Path(path).read_text('utf-8-sig')}",
    )
    return results


def folder_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name).strip("-").lower() or "result"


class Study:
    """A study file with its data loaded, so that a mistake shows before any model runs."""

    def __init__(self, path: Path, models: Sequence[str], limit: int | None) -> None:
        study = read_study(path)
        self.home, self.limit = path.parent, limit
        self.title: str = study.get("title", path.stem)
        self.models: dict[str, Entry] = {name: {"name_or_folder": name} for name in models}
        for entry in () if models else study["models"]:
            name = entry.pop("name")
            label = entry.pop("label", name)
            self.models[label] = entry | {"name_or_folder": self._located(name)}
        for loading in self.models.values():
            read_config(
                loading["name_or_folder"],
                **{k: loading[k] for k in ("revision", "trust_remote_code") if k in loading},
            )
        folders = [folder_name(name) for name in (*study["analyses"], "cache", *self.models)]
        if len(set(folders)) < len(folders):
            raise ValueError(
                f"{path}: two analyses would share a folder, or one is named 'cache'. Rename one."
            )
        self.tasks = {name: self._task(name, entry) for name, entry in study["tasks"].items()}
        self.interventions = {
            name: self._resolved(entry) for name, entry in study["interventions"].items()
        }
        self.analyses = {name: self._resolved(entry) for name, entry in study["analyses"].items()}

    def on(
        self, model: Model, options: Mapping[str, Any], folder: Path | None = None
    ) -> dict[str, Result]:
        """Every analysis on one model. Probes, which belong to that model, are saved in `folder`."""
        built: dict[str, Any] = {}
        results = {}
        for name, entry in self.analyses.items():
            arguments = dict(entry)
            for key in ("interventions", "pruned", "pruning"):
                if key in arguments and set(arguments[key]) <= set(self.interventions):
                    for own in (own for own in arguments[key] if own not in built):
                        built[own] = call(self.interventions[own], model, options)
                    arguments[key] = {own: built[own] for own in arguments[key]}
            result = call(arguments, model, options)
            if isinstance(result, Probes) and folder is not None:
                result.save(folder / folder_name(name))
            results[name] = result.result if isinstance(result, Probes) else result
        return results

    def _resolved(self, entry: Entry) -> Entry:
        """With tasks loaded, paths taken from the file's folder, and the limit applied."""
        resolved = dict(entry)
        for key, value in entry.items():
            if key in TASK_KEYS and not isinstance(value, float):
                resolved[key] = self._tasks(value)
            elif key in ("calibration", "text", "folder") and isinstance(value, str):
                resolved[key] = self._located(value)
            elif key == "ablate":
                arguments = self._resolved(value)
                resolved[key] = partial(ABLATIONS[arguments.pop("kind")], **arguments)
        parameters = inspect.signature((ANALYSES | INTERVENTIONS)[entry["kind"]]).parameters
        if "tasks" in parameters and "tasks" not in entry:
            resolved["tasks"] = self._tasks(list(parameters["tasks"].default))
        for key in ("samples", "max_windows"):
            if self.limit is not None and key in parameters:
                resolved[key] = min(
                    self.limit, entry.get(key, parameters[key].default) or self.limit
                )
        return resolved

    def _tasks(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._tasks(own) for name, own in value.items()}
        if isinstance(value, list):
            return [self._tasks(own) for own in value]
        return self.tasks[value] if value in self.tasks else self._task(None, {"source": value})

    def _task(self, name: str | None, entry: Entry) -> Task:
        limits = [limit for limit in (entry.get("limit"), self.limit) if limit is not None]
        source = entry["source"]
        if isinstance(source, str) and source not in NAMES and Path(source).suffix:
            source = self.home / source
        arguments: Entry = {**entry, "source": source, "limit": min(limits, default=None)}
        return load_task(**arguments, name=name)

    def _located(self, name: str) -> str:
        return (
            str(self.home / name)
            if (self.home / name).exists() and name not in ("c4", "wikitext2")
            else name
        )


def call(entry: Entry, model: Model, options: Mapping[str, Any]) -> Any:
    arguments = dict(entry)
    function = (ANALYSES | INTERVENTIONS)[arguments.pop("kind")]
    parameters = inspect.signature(function).parameters
    return function(
        *[model] * ("model" in parameters),
        **arguments,
        **(options if "options" in parameters else {}),
    )
