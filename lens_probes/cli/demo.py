"""A tour of the package on built-in data, sized for a laptop."""

from __future__ import annotations

import warnings
from functools import partial

from lens_probes.data.example import Task
from lens_probes.data.tasks import load_task
from lens_probes.engine.runner import Runner
from lens_probes.interventions.heads import mean_heads
from lens_probes.interventions.pruning.prune import prune
from lens_probes.models.network import Model
from lens_probes.readouts.candidates import candidates
from lens_probes.readouts.generation import sample_tokens
from lens_probes.readouts.lens import logit_lens
from lens_probes.readouts.top_tokens import top_tokens
from lens_probes.results.result import Result
from lens_probes.studies.comparison import compare
from lens_probes.studies.heads.sweep import sweep_heads
from lens_probes.studies.inspection import inspect_pruning
from lens_probes.studies.pathway.study import pathways

HEADINGS = (
    "One prompt, layer by layer",
    "Which heads find the indirect object?",
    "The answer at each layer, ablated and pruned",
    "Ablated heads against pruning",
    "Wanda, from inside",
    "Question and answer pathways",
)
_TWO_SOLVED_QUESTIONS = (
    "Q: What is the capital of Bavaria?\nA: Munich\n"
    "Q: Austin is the capital of which state?\nA: Texas\n"
    "Q: {prompt}\nA:"
)


def demo(model: Model) -> dict[str, Result]:
    """A result for each of the HEADINGS. The last is left out if the model cannot do it."""
    ioi, capitals = _ioi_prompts(model), load_task("capitals", limit=32)
    ablate = partial(mean_heads, reference=load_task("ioi_abc", limit=32))
    sweep = sweep_heads(model, ioi, ablate=ablate, metric="logit_diff", screen=16)
    helpful = sweep.ranked().query("not estimated").nsmallest(3, "delta")
    heads = list(zip(helpful["layer"], helpful["head"], strict=True))
    calibration = sample_tokens(model)
    pruned = {
        "wanda": prune(model, "wanda", calibration=calibration),
        "sparsegpt": prune(model, "sparsegpt", calibration=calibration),
    }
    results = [
        top_tokens(model, ioi[0]),
        sweep,
        logit_lens(model, ioi, {"top 3 heads": ablate(heads), **pruned}),
        compare(
            model,
            [ioi[16:], capitals],
            prompts={"ioi": ioi[:8]},
            pruning=pruned,
            metric="logit_diff",
            screen=4,
            random_draws=2,
        ),
        inspect_pruning(
            model, ioi[:16], {"wanda": pruned["wanda"]}, metric="logit_diff", screen=12
        ),
    ]
    try:
        results.append(
            pathways(
                model,
                "capital_questions",
                limit=100,
                max_new_tokens=4,
                template=_TWO_SOLVED_QUESTIONS,
            )
        )
    except ValueError as error:  # A model that knows no capitals leaves a probe nothing to learn.
        warnings.warn(f"The pathway study was left out. {error}", stacklevel=2)
    return dict(zip(HEADINGS, results, strict=False))


def _ioi_prompts(model: Model) -> Task:
    """Prompts whose two names start with different tokens, as a logit difference requires."""
    encoder, usable = Runner(model).encoder, []
    for example in load_task("ioi", limit=64):
        _, rivals = candidates(encoder, example, "")
        if rivals:
            usable.append(example)
    return Task("ioi", usable[:32])
