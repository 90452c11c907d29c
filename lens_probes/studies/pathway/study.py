"""Answer, probe, knock out, and compare."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Span, Task
from lens_probes.data.tasks import as_tasks
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.interventions.knockout import knockout
from lens_probes.jobs.pieces import compute
from lens_probes.models.network import Model
from lens_probes.readouts.answers import matches
from lens_probes.readouts.generation import Judge, replies
from lens_probes.readouts.probes import samples
from lens_probes.readouts.probes.classifiers import CrossValidated, choose_layers, shuffle, split
from lens_probes.readouts.record import long_form, name_of, record
from lens_probes.results.intervals import auroc
from lens_probes.results.result import Result
from lens_probes.results.summary import aurocs
from lens_probes.studies.pathway import controls as control
from lens_probes.studies.pathway import marking, nulls, verdicts
from lens_probes.studies.pathway.detectors import detector_table

CONTROLS = ("random", "patching", "answer_only", "saliency")
Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class _Settings:
    site: str
    when: Any
    controls: tuple[str, ...]
    template: str | None
    abstain_template: str | None
    max_new_tokens: int
    c: float
    folds: int
    permutations: int
    seed: int


def pathways(
    model: Model,
    questions: Any,
    *,
    limit: int | None = None,
    key: str | Callable[[str], Span | None] = "key",
    site: Literal["resid", "attn", "mlp"] = "resid",
    when: Literal["before_softmax", "after_softmax"] = "before_softmax",
    controls: Sequence[str] = CONTROLS,
    template: str | None = None,
    abstain_template: str | None = None,
    max_new_tokens: int = 12,
    correct: Judge = matches,
    c: float = 0.01,
    folds: int = 5,
    permutations: int = 1000,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Result:
    """Split answers into Q-anchored and A-anchored at every layer, after Luo et al.

    The model answers; a cross-validated probe per layer and task tells right answers from
    hallucinated ones; attention to the question's key tokens is knocked out in all layers; and a
    sample whose probe prediction flips is Q-anchored. Shuffled data can draw the same picture, so
    read `.findings` and `.warnings` before the figures.

    Rows: `condition, task, example, layer`, and

    - `p_clean`, `p_knockout`: the probe's P(hallucinated), before and under the condition;
    - `probe_delta_p`: the change in its probability of the class that it predicted, in points;
    - `group`: set by the condition `"knockout"`, also in the controls' rows, while `flipped` is
      each condition's own;
    - `correct`; `abstained`, when asked again with "I don't know" allowed; `log_popularity`.

    Args:
        questions: Bare questions with answers: one task or several.
        key: The span to block, or a function from a question to it. With the default, a question
            that has no span `"key"` uses `"subject"`, or else the rule-based extractor.
        controls: Which of the paper's to run. The null controls need no pass and always run.
        template: A text with `{prompt}` to ask with, in place of the built-in prompt.
        abstain_template: The same for the I-don't-know measurement.
        site: As in `fit_probes`, like `correct`, `c` and `folds`.
    """
    one_of("site", site, samples.SITES)
    for name in controls:
        one_of("controls", name, CONTROLS)
    at_least(1, max_new_tokens=max_new_tokens, permutations=permutations)
    at_least(3, folds=folds)
    if not c > 0:
        raise ValueError(f"c={c} must be above 0.")
    tasks, runner = as_tasks(questions, limit=limit), Runner(model, "hugging_face", **options)
    conditions = {"knockout": (knockout("key", when=when),)}
    runner.plans(list(conditions.values()))
    settings = _Settings(
        site,
        when,
        tuple(controls),
        template,
        abstain_template,
        max_new_tokens,
        c,
        folds,
        permutations,
        seed,
    )
    marked = [marking.marked(task, key) for task in tasks]
    parts, findings, doubts, failures = [], [], [], []
    for task, (usable, indices) in zip(tasks, marked, strict=True):
        posed = samples.pose(runner, usable, "question", template)
        found = samples.answered(
            runner, usable, posed, correct=correct, max_new_tokens=max_new_tokens
        )
        try:
            fold = split(found.examples, found.labels, folds, seed, task.name)
        except ValueError as error:
            failures.append(str(error))
            continue
        tables = _study(runner, found, fold, settings)
        for table in (table for table in tables.values() if "example" in table):
            table["example"] = indices[table["example"].to_numpy(int)]
        unmarked = pd.DataFrame(
            {
                "task": task.name,
                "example": np.setdiff1d(range(len(task)), indices),
                "reason": "no key tokens",
            }
        )
        tables["dropped"] = pd.concat([unmarked, tables["dropped"]])
        findings += [f"{task.name}: {line}" for line in verdicts.findings(tables)]
        doubts += [f"{task.name}: {line}" for line in verdicts.doubts(tables)]
        parts.append(
            {
                name: table if "task" in table else table.assign(task=task.name)[["task", *table]]
                for name, table in tables.items()
            }
        )
    if not parts:
        raise ValueError(failures[0])
    joined = {
        name: pd.concat([part[name] for part in parts], ignore_index=True) for name in parts[0]
    }
    doubts += [f"A task was left out. {failure}" for failure in failures]
    meta = asdict(settings) | {"key": name_of(key), "correct": name_of(correct)}
    return record(
        "pathways",
        joined.pop("rows"),
        runner,
        tasks,
        conditions,
        meta,
        tables=joined,
        findings=findings,
        doubts=doubts,
    )


def _study(runner: Runner, found: samples.Samples, fold: np.ndarray, settings: _Settings) -> Tables:
    labels, seed, c = found.labels, settings.seed, settings.c
    items = [control.with_random_span(item, seed) for item in found.items]
    shuffled = shuffle(labels, fold, seed)
    table = found.table.assign(
        label_shuffled=shuffled,
        question=[example.text for example in found.examples],
        correct=~labels,
        fold=fold,
        abstained=_abstentions(runner, found, settings),
        p_true=samples.p_true(runner, found),
        log_popularity=np.log10(
            [max(float(e.meta.get("popularity", np.nan)), 1) for e in found.examples]
        ),
        repeats_key=list(map(marking.repeats_key, found.examples, found.table["answer"])),
        n_key=[len(item.spans["key"]) for item in items],
        n_random=[len(item.spans["random"]) for item in items],
    )
    clean = samples.features(runner, items, settings.site)
    blocked = samples.features(
        runner, items, settings.site, condition=(knockout("key", when=settings.when),)
    )
    probes = CrossValidated.fit(clean, labels, fold, c)
    scores = {
        "probe": probes.predict(clean),
        "under knockout": probes.predict(blocked),
        "retrained under knockout": CrossValidated.fit(blocked, labels, fold, c).predict(blocked),
        "shuffled labels": CrossValidated.fit(clean, shuffled, fold, c).predict(clean),
    }
    before, after = scores["probe"], scores["under knockout"]
    layers = {"layer": range(clean.shape[1])}
    best = int(np.argmax([auroc(labels, column)[0] for column in before.T]))
    group = np.where(nulls.flips(before, after), "Q-anchored", "A-anchored")
    table = table.assign(
        layer=best, p_clean=before[:, best], p_knockout=after[:, best], group=group[:, best]
    )
    # What is tested, rather than shown, uses a layer that was chosen without the sample's own fold.
    everyone, chosen = np.arange(len(items)), choose_layers(clean, labels, fold, c)
    held = {name: values[everyone, chosen] for name, values in scores.items()}
    tested = table.assign(
        p_probe=held["probe"],
        p_shuffled=held["shuffled labels"],
        flipped=nulls.flips(held["probe"], held["under knockout"]),
    )
    detectors = detector_table(tested, clean, blocked, chosen, c, seed)
    clean += blocked.mean(0) - clean.mean(0)
    outcomes = {"knockout": (everyone, after), "mean_shift": (everyone, probes.predict(clean))}
    del clean, blocked
    passes = control.passes(runner, items, labels, settings.controls, settings.when, seed)
    for name, (which, own, condition) in passes.items():
        outcomes[name] = (
            which,
            probes.predict(
                samples.features(runner, own, settings.site, condition=condition), which
            ),
        )
    table["saliency"] = np.nan
    if "saliency" in settings.controls:
        tagged = [
            replace(item, draw=int(k), targets=(int(label),))
            for item, k, label in zip(items, fold, labels, strict=True)
        ]
        table["saliency"] = compute(
            runner,
            control.saliency,
            tagged,
            [()],
            site=samples.SITES[settings.site],
            layer=best,
            probes=probes.probes[:, best],
        )["saliency"][0]
    about = table[["task", "example", "correct", "abstained", "log_popularity"]]
    rows = [
        long_form(
            [{"condition": [name]}, about.iloc[which], layers],
            p_clean=before[which],
            p_knockout=p,
            probe_delta_p=nulls.delta_p(before[which], p),
            group=group[which],
            flipped=nulls.flips(before[which], p),
        )
        for name, (which, p) in outcomes.items()
    ]
    traits = {"accuracy": ~labels, "idk_rate": table["abstained"].to_numpy(bool)}
    answers = (
        table.groupby(["group", "answer"])
        .agg(n=("correct", "size"), accuracy=("correct", "mean"))
        .reset_index()
    )
    return {
        "rows": pd.concat(rows, ignore_index=True),
        "verdict": verdicts.verdict(
            labels, held["probe"], held["under knockout"], held["retrained under knockout"]
        ),
        "detectors": detectors,
        "auroc": aurocs(
            long_form([table[["task", "label", "label_shuffled"]], layers], **scores),
            ["task", "layer"],
            {name: name for name in scores},
        ),
        "gaps": nulls.gaps(
            before, after, outcomes["mean_shift"][1], traits, settings.permutations, seed
        ),
        "flips": nulls.directions(before, after),
        "answers": answers.sort_values(["group", "n"], ascending=False, kind="stable")
        .groupby("group")
        .head(5),
        "samples": table.drop(columns=["label", "label_shuffled"]),
        "dropped": found.dropped,
        "tokens": marking.strips(runner, items[:3], table),
    }


def _abstentions(runner: Runner, found: samples.Samples, settings: _Settings) -> np.ndarray:
    posed = samples.pose(
        runner, Task("questions", found.examples), "abstain", settings.abstain_template
    )
    stop = ["\n"] * isinstance(posed[0].prompt, str)
    return replies(
        runner,
        posed,
        {"clean": ()},
        correct=matches,
        stop=stop,
        max_new_tokens=settings.max_new_tokens,
    )[1]["abstained"].to_numpy()
