"""Count the work of one step of a study. The unit is one token through all of the model's blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import Any

from lens_probes.data.example import Example, Task
from lens_probes.engine.batches import Batch
from lens_probes.engine.grouping import group
from lens_probes.engine.runner import Runner
from lens_probes.interventions.positions import Where
from lens_probes.models import weights
from lens_probes.readouts.generation import pose, style_for
from lens_probes.readouts.likelihood import text_windows
from lens_probes.readouts.probes.samples import p_true_prompt
from lens_probes.studies.positions import swept_positions
from lens_probes.study_files.functions import INTERVENTION_KEYS, Entry

# What pruning costs, in passes over the calibration text.
PRUNING_PASSES = {"magnitude": 0.0, "wanda": 1.7, "sparsegpt": 3.0}
# What a control of the pathway study costs, in passes over the answered questions.
_CONTROL_PASSES = {"saliency": 3.0, "random": 1.0, "patching": 0.5, "random_patching": 0.5}
_TASK_SAMPLE = 64


@dataclass(frozen=True)
class Work:
    """The quantities that the steps' costs are made of.

    Attributes:
        settings: The step's entry, with its function's defaults.
    """

    runner: Runner
    settings: Entry

    def total(self) -> float:
        """Zero for a step that runs no model, such as `scale_heads`."""
        cost = _COSTS.get(self.settings["kind"])
        return float(cost(self)) if cost else 0.0

    @cached_property
    def tasks(self) -> list[Task]:
        get = self.settings.get
        return _flatten(get("examples") or get("questions") or get("tasks"))

    @property
    def n_examples(self) -> int:
        return sum(len(task[: self.settings.get("limit")]) for task in self.tasks)

    @property
    def n_conditions(self) -> int:
        return 1 + len(self.settings.get("interventions") or self.settings.get("pruned") or ())

    @cached_property
    def one_pass(self) -> float:
        """Running every example once."""
        return self.tokens_of(lambda task: task)

    def tokens_of(self, rewrite: Callable[[Task], Sequence[Example]]) -> float:
        """Running every example once, in the form that `rewrite` gives it."""
        tasks = [task[: self.settings.get("limit")] for task in self.tasks]
        return sum(
            len(task) * _tokens_each(self.runner, rewrite(task[:_TASK_SAMPLE])) for task in tasks
        )

    def questions(self, style: str, template: str | None = None) -> float:
        """The prompts with the instructions, solved examples and chat turns that they are asked in."""
        return self.tokens_of(
            lambda task: [
                Example(example.prompt)
                for example in pose(self.runner, task, style_for(task, style), template)
            ]
        )

    @property
    def answer_tokens(self) -> int:
        """Every answer at its longest."""
        return int(self.n_examples * self.settings["max_new_tokens"])

    @property
    def p_true(self) -> float:
        """Asking the model whether each of its answers is true."""
        prompts = self.tokens_of(lambda task: [p_true_prompt(self.runner, e, "") for e in task])
        return prompts + self.answer_tokens

    @property
    def unembedding(self) -> float:
        """The logits of one token."""
        net = self.runner.net
        return float(net.cfg.d_model * net.cfg.d_vocab / weights.block_size(net))

    @property
    def lens(self) -> float:
        return self.one_pass + self.n_examples * self.runner.net.n_layers * self.unembedding

    @property
    def answers(self) -> float:
        """Generating them. That is slower per token, but most answers end early."""
        return self.answer_tokens * (1 + self.unembedding)

    @property
    def text(self) -> float:
        """Measuring perplexity once."""
        if self.settings["text"] is None:
            return 0.0
        text, window, max_windows = (
            self.settings[key] for key in ("text", "window", "max_windows")
        )
        *_, protocol = text_windows(self.runner, text, window, max_windows)
        return float(protocol["tokens_scored"] * (1 + self.unembedding))

    @property
    def passes_per_sweep(self) -> float:
        """The clean pass, and half a pass for each head, since the layers below it are reused."""
        net, screen = self.runner.net, self.settings.get("screen")
        if screen is None:
            return 1 + len(net.heads) / 2
        gradient = 3
        spot_check = (net.n_heads + screen) / 32  # Doubtful heads, on one prompt in 32.
        return float(1 + gradient + screen / 2 + spot_check)

    @property
    def sweep(self) -> float:
        return self.passes_per_sweep * self.one_pass

    @property
    def positions(self) -> float:
        """What a sweep by position costs, in sweeps. An edit spares the tokens before it."""
        if self.settings["positions"] is None:
            return 1.0
        encoder = self.runner.encoder
        prompts = encoder.prompts([task[:8] for task in self.tasks])
        swept = swept_positions(self.settings["positions"], encoder, prompts).positions
        first = prompts[0]
        starts = [Where.of(position).codes(first).index(1) for position in swept]
        return sum((first.n_prompt + 1 - start) / first.n_prompt for start in starts)

    @property
    def probes_per_task(self) -> int:
        """Cross-validations of every layer, and one probe for each pair of folds to choose a layer."""
        cross_validations = {"fit_probes": 2, "pathways": 3}.get(self.settings["kind"])
        if cross_validations is None:
            return 0
        folds = self.settings["folds"]
        return int(self.runner.net.n_layers * (cross_validations * folds + comb(folds, 2)))

    def prunings_used(self, interventions: Mapping[str, Entry]) -> int:
        """How many sets of other weights the step puts into the model."""
        get = self.settings.get
        names = [name for key in INTERVENTION_KEYS for name in get(key) or ()]
        named = [interventions[name]["kind"] for name in names if name in interventions]
        methods = [name for name in names if name not in interventions]
        methods += [*get("methods", ())] * len(get("sparsities", ()))
        made = self.repeated(methods) if "calibration_draws" in self.settings else methods
        return len(made) + sum(kind in ("prune", "load_weights") for kind in named)

    def repeated(self, methods: Iterable[str]) -> list[str]:
        """Each calibrated method once for every calibration draw, and any other name once."""
        draws = self.settings["calibration_draws"]
        return [name for name in methods for _ in range(draws if PRUNING_PASSES.get(name) else 1)]

    def pruning(self, methods: Iterable[str]) -> float:
        """A name that is not a method's is one of the study's interventions, and is counted there."""
        length = self.settings["length"] or min(self.runner.net.n_ctx, 2048)
        passes = sum(PRUNING_PASSES.get(method, 0) for method in methods)
        return float(passes * self.settings["samples"] * length)


def _compare(work: Work) -> float:
    settings = work.settings
    given, searched = settings["heads"] or {}, settings["prompts"] or {}
    # A series is ablated in four ways, and a random one in two.
    lines = 4 * (len(given) + len(searched)) + 2 * settings["random_draws"]
    # An ablation reuses the layers below its first head.
    prunings = work.repeated(settings["pruning"])
    scoring_passes = 1 + len(prunings) + 0.75 * lines * settings["max_heads"]
    search_passes = 4 * settings["max_heads"] * work.passes_per_sweep
    search_tokens = sum(
        len(task) * _tokens_each(work.runner, task[:_TASK_SAMPLE]) for task in _flatten(searched)
    )
    pruning = work.pruning(prunings)
    return float(pruning + search_passes * search_tokens + scoring_passes * work.one_pass)


def _search_heads(work: Work) -> float:
    one_round = work.sweep + work.settings["random_draws"] * work.one_pass
    return float(work.settings["k"] * one_round)


def _faithfulness(work: Work) -> float:
    n_sizes = len(work.settings["sizes"] or range(12))
    return float(2 + n_sizes * (1 + work.settings["random_draws"])) * work.one_pass


def _sweep_sparsity(work: Work) -> float:
    methods = work.repeated(work.settings["methods"])
    one_level = work.pruning(methods) + len(methods) * (work.one_pass + work.text)
    return len(work.settings["sparsities"]) * one_level


def _compare_removal(work: Work) -> float:
    settings, n_heads = work.settings, 5
    if isinstance(settings["ranking"], list):
        n_heads = len(settings["ranking"])
    prunings = [*settings["methods"]] * len(settings["sparsities"])
    by_head = ["wanda"] * len(settings["head_sparsities"])
    head_sets = (n_heads + len(by_head)) * (1 + settings["random_draws"])
    return work.pruning(prunings + by_head) + (1 + len(prunings) + head_sets) * work.one_pass


def _sweep_knockout(work: Work) -> float:
    keys = work.settings["keys"]
    windows = work.runner.net.n_layers * (len(keys) if isinstance(keys, dict) else 1)
    return 0.6 * windows * work.one_pass  # A window reuses the layers below it.


def _generate(work: Work) -> float:
    return work.n_conditions * (work.questions(work.settings["ask"]) + work.answers)


def _fit_probes(work: Work) -> float:
    questions = work.questions(work.settings["ask"], work.settings["template"])
    if work.settings["labels"] is not None:
        return questions + work.n_examples  # Nothing is generated, and a gold answer is short.
    answered = questions + work.answer_tokens
    return questions + work.answers + answered + work.p_true


def _pathways(work: Work) -> float:
    """Each question is asked twice, and read with and without the knockout. Balancing saves some."""
    settings = work.settings
    questions = work.questions("question", settings["template"])
    may_abstain = work.questions("abstain", settings["abstain_template"])
    passes = 2 + sum(_CONTROL_PASSES.get(name, 0) for name in settings["controls"])
    reading = passes * (questions + work.answer_tokens)
    return questions + may_abstain + 2 * work.answers + reading + work.p_true


_COSTS: dict[str, Callable[[Work], float]] = {
    "prune": lambda work: work.pruning([work.settings["method"]]),
    "logit_lens": lambda work: work.n_conditions * work.lens,
    "evaluate": lambda work: work.n_conditions * work.one_pass * (1 + work.unembedding / 4),
    "perplexity": lambda work: work.n_conditions * work.text,
    "generate": _generate,
    "fit_probes": _fit_probes,
    "sweep_heads": lambda work: work.sweep * work.positions,
    "sweep_layers": lambda work: (
        (2 + work.runner.net.n_layers * work.positions / 2) * work.one_pass
    ),
    "measure": lambda work: work.n_conditions * work.one_pass,
    "attention": lambda work: work.n_conditions * work.one_pass,
    "faithfulness": _faithfulness,
    "inspect_pruning": lambda work: work.n_conditions * (work.sweep + 2 * work.lens),
    "attribute_logits": lambda work: work.sweep + work.runner.net.n_layers * work.one_pass,
    "search_heads": _search_heads,
    "compare": _compare,
    "compare_removal": _compare_removal,
    "sweep_sparsity": _sweep_sparsity,
    "sweep_knockout": _sweep_knockout,
    "pathways": _pathways,
}


def _flatten(tasks: Any) -> list[Task]:
    """The tasks in a list or a mapping, however nested."""
    if isinstance(tasks, Task):
        return [tasks]
    members = tasks.values() if isinstance(tasks, Mapping) else tasks or ()
    return [task for member in members for task in _flatten(member)]


def _tokens_each(runner: Runner, sample: Sequence[Example]) -> float:
    """The tokens of one pass, for each example. Shared ones count once."""
    items = []
    for example in sample:
        if example.choices:
            items += runner.encoder.answers(example, example.choices, "")
        else:
            items.append(runner.encoder.prompt(example))
    batches = [
        Batch([items[index] for index in indices], share=True)
        for indices in group(items, runner.budget, share=True)
    ]
    distinct = sum(len(batch.packing.place) for batch in batches if batch.packing)
    return distinct / len(sample)
