"""The functions that a study file can call.

An entry's `kind` is a function's name, and its other keys are that function's arguments.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from lens_probes.interventions import heads
from lens_probes.interventions.export import load_weights
from lens_probes.interventions.knockout import knockout
from lens_probes.interventions.pruning.prune import prune
from lens_probes.readouts.generation import generate
from lens_probes.readouts.lens import logit_lens
from lens_probes.readouts.likelihood import evaluate, perplexity
from lens_probes.readouts.probes.fitting import fit_probes
from lens_probes.studies.comparison import compare
from lens_probes.studies.heads.attribution import attribute_logits
from lens_probes.studies.heads.search import search_heads
from lens_probes.studies.heads.sweep import sweep_heads
from lens_probes.studies.information_flow import sweep_knockout
from lens_probes.studies.inspection import inspect_pruning
from lens_probes.studies.pathway.study import pathways
from lens_probes.studies.sparsity import sweep_sparsity

Entry = dict[str, Any]


def _by_name(*functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for function in functions}


ABLATIONS = _by_name(
    heads.scale_heads, heads.mean_heads, heads.layer_mean_heads, heads.resample_heads
)
INTERVENTIONS = ABLATIONS | _by_name(knockout, prune, load_weights)
ANALYSES = _by_name(
    logit_lens,
    evaluate,
    perplexity,
    generate,
    fit_probes,
    sweep_heads,
    search_heads,
    compare,
    sweep_sparsity,
    inspect_pruning,
    attribute_logits,
    sweep_knockout,
    pathways,
)
FUNCTIONS = INTERVENTIONS | ANALYSES

# The arguments whose values stand for something else: tasks, files, or the study's interventions.
TASK_KEYS = ("examples", "questions", "tasks", "reference", "held_out", "prompts")
PATH_KEYS = ("calibration", "text", "folder")
INTERVENTION_KEYS = ("interventions", "pruned", "pruning")


def parameters(entry: Entry) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(FUNCTIONS[entry["kind"]]).parameters


def with_defaults(entry: Entry) -> Entry:
    """The entry, and the function's default for each argument that it leaves out."""
    defaults = {name: parameter.default for name, parameter in parameters(entry).items()}
    return defaults | entry


def call(entry: Entry, model: Any, options: Mapping[str, Any]) -> Any:
    """Call the entry's function. It gets the model and the run options only if it takes them.

    A run option in the entry itself comes before the one in `options`.
    """
    arguments = {key: value for key, value in entry.items() if key != "kind"}
    if "model" in parameters(entry):
        arguments["model"] = model
    if "options" in parameters(entry):
        arguments = {**options, **arguments}
    return FUNCTIONS[entry["kind"]](**arguments)
