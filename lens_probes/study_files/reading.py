"""A study file: models, tasks, interventions and analyses, validated before anything runs."""

from __future__ import annotations

import inspect
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from lens_probes.data.tasks import load_task
from lens_probes.interventions import heads
from lens_probes.interventions.export import load_weights
from lens_probes.interventions.knockout import knockout
from lens_probes.interventions.pruning.prune import prune
from lens_probes.interventions.pruning.pruners import METHODS
from lens_probes.models.loading import load_model
from lens_probes.readouts.generation import generate
from lens_probes.readouts.lens import logit_lens
from lens_probes.readouts.likelihood import evaluate, perplexity
from lens_probes.readouts.probes.fitting import fit_probes
from lens_probes.studies.comparison import compare
from lens_probes.studies.heads.attribution import attribute_logits
from lens_probes.studies.heads.sweep import search_heads, sweep_heads
from lens_probes.studies.information_flow import sweep_knockout
from lens_probes.studies.pathway.study import pathways
from lens_probes.studies.sparsity import inspect_pruning, sweep_sparsity

FORMAT = 1
Entry = dict[str, Any]

# An entry's `kind` is a function's name, and its other keys are that function's arguments.
ABLATIONS: dict[str, Callable[..., Any]] = {
    f.__name__: f
    for f in (heads.scale_heads, heads.mean_heads, heads.layer_mean_heads, heads.resample_heads)
}
INTERVENTIONS: dict[str, Callable[..., Any]] = ABLATIONS | {
    f.__name__: f for f in (knockout, prune, load_weights)
}
ANALYSES: dict[str, Callable[..., Any]] = {
    f.__name__: f
    for f in (
        *(
            logit_lens,
            evaluate,
            perplexity,
            generate,
            fit_probes,
            sweep_heads,
            search_heads,
            compare,
        ),
        *(sweep_sparsity, inspect_pruning, attribute_logits, sweep_knockout, pathways),
    )
}
TASK_KEYS = ("examples", "questions", "tasks", "reference", "held_out", "prompts")
_CHECKED_LATER = ("interventions", "pruned", "ablate", "pruning")


def read_study(path: Path) -> Entry:
    """The file's tables, each with `name`s filled in. Errors name the key, and the likely right one."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no study file {path}.")
    try:
        study = tomllib.loads(path.read_text("utf-8-sig"))
        _validate(study)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return study


def _validate(study: Entry) -> None:
    _known("", study, ("format", "title", "models", "tasks", "interventions", "analyses"))
    if study.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"format = {study['format']!r}, and this version reads format {FORMAT}. Upgrade lens_probes."
        )
    shapes = {
        "title": str,
        "models": list[str | Entry],
        "tasks": dict[str, Entry],
        "interventions": dict[str, Entry],
        "analyses": dict[str, Entry],
    }
    for key, shape in shapes.items():
        if key in ("models", "analyses") and not study.get(key):
            raise ValueError(f"{key} is missing or empty.")
        if key in study:
            _typed(key, study[key], shape)
    study["models"] = [{"name": own} if isinstance(own, str) else own for own in study["models"]]
    for index, entry in enumerate(study["models"]):
        _arguments(
            f"models[{index}]",
            entry,
            load_model,
            skip=["name_or_folder"],
            extra={"name": str, "label": str},
        )
        if "name" not in entry:
            raise ValueError(f"models[{index}].name is missing.")
    labels = [entry.get("label", entry["name"]) for entry in study["models"]]
    if len(set(labels)) < len(labels):
        raise ValueError("Two models have the same name. Give each a label.")
    for name, entry in study.setdefault("tasks", {}).items():
        _arguments(f"tasks.{name}", entry, load_task, skip=["name"])
    for name, entry in study.setdefault("interventions", {}).items():
        _call(f"interventions.{name}", entry, INTERVENTIONS)
    for name, entry in study["analyses"].items():
        where = f"analyses.{name}"
        _call(where, entry, ANALYSES)
        if "ablate" in entry:
            _typed(f"{where}.ablate", entry["ablate"], Entry)
            _call(f"{where}.ablate", entry["ablate"], ABLATIONS, skip=["heads"])
        for key in ("interventions", "pruned", "pruning"):
            _typed(f"{where}.{key}", entry.get(key, []), list[str])
            methods = METHODS * (
                key == "pruning" and not set(entry.get(key, [])) & set(study["interventions"])
            )
            _known(f"{where}.{key}: ", entry.get(key, []), [*study["interventions"], *methods])


def _call(
    where: str,
    entry: Entry,
    functions: Mapping[str, Callable[..., Any]],
    skip: Collection[str] = (),
) -> None:
    if not isinstance(entry.get("kind"), str):
        raise ValueError(f"{where}.kind is missing. It is one of {', '.join(functions)}.")
    _known(f"{where}.kind: ", [entry["kind"]], functions)
    function = functions[entry["kind"]]
    runs = (
        {"bos": bool, "batch_tokens": int, "fast": bool}
        if "options" in inspect.signature(function).parameters
        else {}
    )
    _arguments(where, entry, function, skip=["model", *skip], extra={"kind": str} | runs)


def _arguments(
    where: str,
    entry: Entry,
    function: Callable[..., Any],
    skip: Collection[str],
    extra: Mapping[str, Any] = {},
) -> None:
    parameters = {
        name: p
        for name, p in inspect.signature(function).parameters.items()
        if name not in (*skip, "options")
    }
    _known(f"{where}.", entry, [*parameters, *extra])
    hints = get_type_hints(function) | dict(extra)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in entry:
            raise ValueError(f"{where}.{name} is missing.")
    for name, value in entry.items():
        if name not in _CHECKED_LATER:
            _typed(f"{where}.{name}", value, hints[name])


def _known(where: str, given: Iterable[str], allowed: Collection[str]) -> None:
    for key in given:
        if key not in allowed:
            close = get_close_matches(key, list(allowed), n=1)
            hint = (
                f"Did you mean {close[0]!r}?"
                if close
                else f"Known here: {', '.join(allowed) or 'nothing'}."
            )
            raise ValueError(f"{where}{key} is not known. {hint}")


def _typed(where: str, value: Any, hint: Any) -> None:
    try:
        TypeAdapter(hint, config={"arbitrary_types_allowed": True}).validate_python(
            value, strict=True
        )
    except ValidationError as error:
        raise ValueError(f"{where} = {value!r}: {error.errors()[0]['msg']}.") from error
