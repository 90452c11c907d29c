"""Ablate attention heads, read every layer, and compare with pruned weights."""

# Names load on first use, so that importing the package, or asking for --help, loads no PyTorch.

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lens_probes._version import __version__ as __version__

if TYPE_CHECKING:
    from lens_probes.data.example import Example, Task
    from lens_probes.data.keywords import key_spans
    from lens_probes.data.tasks import load_task
    from lens_probes.data.text import load_text
    from lens_probes.engine.runner import RunOptions
    from lens_probes.head import Head
    from lens_probes.interventions.attach import apply, hooks
    from lens_probes.interventions.export import load_weights, save_pretrained
    from lens_probes.interventions.heads import (
        layer_mean_heads,
        mean_heads,
        resample_heads,
        scale_heads,
    )
    from lens_probes.interventions.knockout import knockout
    from lens_probes.interventions.pruners import prune_matrix
    from lens_probes.interventions.pruning import prune
    from lens_probes.interventions.weights import Weights
    from lens_probes.models.loading import load_model
    from lens_probes.readouts.generation import generate, sample_tokens
    from lens_probes.readouts.lens import logit_lens, top_tokens
    from lens_probes.readouts.likelihood import evaluate, harness_model, perplexity
    from lens_probes.readouts.probes import Probes, fit_probes, load_probes
    from lens_probes.readouts.tuned_lens import TunedLens, load_tuned_lens, train_tuned_lens
    from lens_probes.results.figures import save_figure
    from lens_probes.results.report import write_report
    from lens_probes.results.result import Result, combine, load_result
    from lens_probes.studies.attribution import attribute_logits
    from lens_probes.studies.comparison import compare
    from lens_probes.studies.heads import head_overlap, search_heads, sweep_heads
    from lens_probes.studies.information_flow import sweep_knockout
    from lens_probes.studies.pathway.study import pathways
    from lens_probes.studies.sparsity import inspect_pruning, sweep_sparsity
    from lens_probes.studies.study_run import run_study
    from lens_probes.studies.support import check_model

_MODULES = {
    "models.loading": "load_model",
    "data.example": "Example Task",
    "data.tasks": "load_task",
    "data.text": "load_text",
    "data.keywords": "key_spans",
    "head": "Head",
    "engine.runner": "RunOptions",
    "interventions.heads": "layer_mean_heads mean_heads resample_heads scale_heads",
    "interventions.knockout": "knockout",
    "interventions.pruners": "prune_matrix",
    "interventions.pruning": "prune",
    "interventions.weights": "Weights",
    "interventions.export": "load_weights save_pretrained",
    "interventions.attach": "apply hooks",
    "readouts.lens": "logit_lens top_tokens",
    "readouts.tuned_lens": "TunedLens load_tuned_lens train_tuned_lens",
    "readouts.likelihood": "evaluate harness_model perplexity",
    "readouts.generation": "generate sample_tokens",
    "readouts.probes": "Probes fit_probes load_probes",
    "studies.heads": "head_overlap search_heads sweep_heads",
    "studies.comparison": "compare",
    "studies.sparsity": "inspect_pruning sweep_sparsity",
    "studies.attribution": "attribute_logits",
    "studies.information_flow": "sweep_knockout",
    "studies.pathway.study": "pathways",
    "studies.study_run": "run_study",
    "studies.support": "check_model",
    "results.result": "Result combine load_result",
    "results.report": "write_report",
    "results.figures": "save_figure",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = [
    "Example",
    "Head",
    "Probes",
    "Result",
    "RunOptions",
    "Task",
    "TunedLens",
    "Weights",
    "apply",
    "attribute_logits",
    "check_model",
    "combine",
    "compare",
    "evaluate",
    "fit_probes",
    "generate",
    "harness_model",
    "head_overlap",
    "hooks",
    "inspect_pruning",
    "key_spans",
    "knockout",
    "layer_mean_heads",
    "load_model",
    "load_probes",
    "load_result",
    "load_task",
    "load_text",
    "load_tuned_lens",
    "load_weights",
    "logit_lens",
    "mean_heads",
    "pathways",
    "perplexity",
    "prune",
    "prune_matrix",
    "resample_heads",
    "run_study",
    "sample_tokens",
    "save_figure",
    "save_pretrained",
    "scale_heads",
    "search_heads",
    "sweep_heads",
    "sweep_knockout",
    "sweep_sparsity",
    "top_tokens",
    "train_tuned_lens",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lens_probes' has no attribute {name!r}")
    return getattr(import_module(f"lens_probes.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
