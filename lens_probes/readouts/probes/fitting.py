"""One linear probe per layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import safetensors.numpy
from jaxtyping import Float

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Task
from lens_probes.data.tasks import as_task
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.interventions.positions import Where
from lens_probes.models import identity
from lens_probes.models.network import Model
from lens_probes.readouts.answers import matches
from lens_probes.readouts.generation import Judge, style_for
from lens_probes.readouts.probes import classifiers, samples
from lens_probes.readouts.probes.classifiers import CrossValidated
from lens_probes.readouts.record import long_form, name_of, record
from lens_probes.results import storage
from lens_probes.results.intervals import auroc
from lens_probes.results.result import Result, as_stored, from_stored, load_result

LabelSource = Sequence[bool | int] | str | None


@dataclass(frozen=True, eq=False, repr=False)
class Probes:
    """Probes fitted on all the examples, and the cross-validated `result` that says how good they are.

    Attributes:
        weights: Each layer's weights on the raw activation, then its bias.
        settings: How prompts were posed and where they were read. `predict` does the same.
    """

    weights: Float[np.ndarray, "layer d_model+1"]
    settings: dict[str, Any]
    made_with: dict[str, Any]
    result: Result

    @property
    def rows(self) -> pd.DataFrame:
        return self.result.rows

    def summary(self) -> pd.DataFrame:
        """The AUROC of each layer's probe on unseen folds, beside the baselines."""
        return self.result.summary()

    def plot(self, metric: str | None = None, *, by: str | None = None) -> go.Figure:
        return self.result.plot(metric, by=by)

    def predict(
        self,
        model: Model,
        examples: Any,
        *,
        labels: LabelSource = None,
        correct: Judge = matches,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Read other examples. `p_probe` is the probability of label 1, and the summary the AUROC.

        Probes of the model's own answers let it answer again, and judge it where there are answers.
        Probes of given labels need `labels` for a summary. Another model is refused.
        """
        options.setdefault("bos", self.settings["bos"])
        runner, task = Runner(model, "hugging_face", **options), as_task(examples)
        identity.require_same(runner.net, self.made_with, "These probes")
        if self.settings["labels"] == "generated" and labels is not None:
            raise ValueError(
                "These probes read the model's own answers, which labels= cannot describe. Use "
                "correct=."
            )
        judged = correct is not matches or all(example.answers for example in task)
        found = _samples(
            runner, task, self.settings, labels, correct if judged else lambda example, text: False
        )
        table = (
            found.table
            if judged or labels is not None
            else found.table.drop(columns="label", errors="ignore")
        )
        activations = samples.features(
            runner, found.items, self.settings["site"], self.settings["position"]
        )
        rows = long_form(
            [table, {"layer": range(len(self.weights))}],
            p_probe=classifiers.predict(self.weights, activations),
        )
        return record(
            "probes",
            rows,
            runner,
            [task],
            {},
            self.settings,
            tables={"dropped": found.dropped},
            doubts=_doubts(found, table),
        )

    def save(self, folder: str | Path) -> Path:
        """Write safetensors, Parquet and JSON, which `load_probes` reads."""
        header = {"settings": self.settings, "made_with": self.made_with}
        weights = safetensors.numpy.save({"weights": self.weights})
        return storage.write_probes(Path(folder), header, weights, *as_stored(self.result))

    def __repr__(self) -> str:
        return (
            f"Probes({self.made_with['name']!r}, {len(self.weights)} layers, "
            f"site={self.settings['site']!r})"
        )

    def _repr_html_(self) -> str:
        return self.result._repr_html_()


def fit_probes(
    model: Model,
    examples: Any,
    *,
    labels: LabelSource = None,
    site: Literal["resid", "attn", "mlp"] = "resid",
    position: str | int = "answer",
    c: float = 0.01,
    folds: int = 5,
    ask: Literal["auto", "as_is", "question"] = "auto",
    template: str | None = None,
    max_new_tokens: int = 12,
    correct: Judge = matches,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Probes:
    """Fit an L2 logistic probe on each layer's standardised activations (after Orgad et al. 2025).

    By default the model answers each question greedily, and label 1 is a wrong answer. Scores are
    cross-validated: copies of a question, and examples of one `meta["group"]`, stay in one fold,
    and the scaling never sees the test fold. The highest of the layers' scores is optimistic; the
    result's `findings` give the score when the layer too is chosen without the test fold.

    Rows: `task, example, label, fold, layer, p_probe`; `p_shuffled`, from a probe that is trained
    and scored on `label_shuffled`; and for generated answers `answer`, `cut_off`, `log_prob_mean`,
    `log_prob_min`, `log_prob_max` and `p_true`.

    Args:
        labels: Your own, one per example, or the key in `meta` that holds them. The model is then
            fed each prompt and its gold answer, and generates nothing.
        site: The residual stream after each block, or the output of its attention or its MLP.
        position: Read at the last token of the `"answer"`, of the prompt (`"last"`) or of a span,
            or at an index into the prompt.
        c: The inverse strength of the L2 penalty.
        ask: As in `generate`.
        template: A text with `{prompt}`, to pose the questions in your own way.
    """
    one_of("site", site, samples.SITES)
    one_of("ask", ask, ("auto", "as_is", "question"))
    at_least(3, folds=folds)
    at_least(1, max_new_tokens=max_new_tokens)
    if not c > 0:
        raise ValueError(f"c={c} must be above 0.")
    task, runner = as_task(examples), Runner(model, "hugging_face", **options)
    settings = {
        "site": site,
        "position": position,
        "c": c,
        "ask": style_for(task, ask),
        "template": template,
        "max_new_tokens": max_new_tokens,
    }
    settings |= {
        "labels": "generated" if labels is None else "given",
        "correct": name_of(correct),
        "seed": seed,
        "bos": runner.bos,
    }
    found = _samples(runner, task, settings, labels, correct)
    fold = classifiers.split(found.examples, found.labels, folds, seed, task.name)
    activations = samples.features(runner, found.items, site, position)
    shuffled = classifiers.shuffle(found.labels, fold, seed)
    scores = {
        name: CrossValidated.fit(activations, own, fold, c).predict(activations)
        for name, own in (("p_probe", found.labels), ("p_shuffled", shuffled))
    }
    layers = range(runner.net.n_layers)
    with classifiers.many_small_fits():
        weights = np.array(
            [classifiers.fit(activations[:, layer], found.labels, c) for layer in layers]
        )
    rows = long_form(
        [found.table.assign(fold=fold, label_shuffled=shuffled), {"layer": layers}], **scores
    )
    result = record(
        "probes",
        rows,
        runner,
        [task],
        {},
        settings,
        tables={"dropped": found.dropped},
        doubts=_doubts(found, found.table),
    )
    chosen = classifiers.choose_layers(activations, found.labels, fold, c)
    value, low, high = auroc(found.labels, scores["p_probe"][np.arange(len(fold)), chosen])
    result.findings.append(
        f"At the layer chosen on each split's training folds ({', '.join(map(str, np.unique(chosen)))}), "
        f"the AUROC is {value:.2f} ({low:.2f} to {high:.2f})."
    )
    return Probes(weights, settings, identity.signature(runner.net), result)


def load_probes(folder: str | Path) -> Probes:
    """Open what `Probes.save` wrote."""
    folder = Path(folder)
    header, files = storage.read_files(folder, "probes.json")
    weights = safetensors.numpy.load(files["probes.safetensors"])["weights"]
    result = from_stored(folder, header["result"]) if header.get("result") else load_result(folder)
    n_layers = result.meta.get("model", {}).get("n_layers", len(weights))
    if len(weights) != n_layers:
        raise ValueError(
            f"{folder / 'probes.safetensors'} is damaged: it has weights for {len(weights)} "
            f"layers, and the probes' model has {n_layers}."
        )
    return Probes(weights, header["settings"], header["made_with"], result)


def _samples(
    runner: Runner, task: Task, settings: dict[str, Any], labels: LabelSource, correct: Judge
) -> samples.Samples:
    posed = samples.pose(runner, task, settings["ask"], settings["template"])
    if settings["position"] != "answer":
        Where.of(settings["position"]).check(runner.encoder.prompts([posed]))
    if settings["labels"] == "generated":
        found = samples.answered(
            runner, task, posed, correct=correct, max_new_tokens=settings["max_new_tokens"]
        )
        found.table["p_true"] = samples.p_true(runner, found)
        return found
    if labels is None:
        return samples.given(runner, task, posed, None)
    values: list[Any] = (
        [example.meta.get(labels) for example in task] if isinstance(labels, str) else list(labels)
    )
    truth = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
    read = [
        truth.get(str(value.item() if hasattr(value, "item") else value).strip().lower())
        for value in values
    ]
    if len(read) != len(task) or None in read:
        odd = f"the value {values[read.index(None)]!r}" if None in read else f"{len(read)} labels"
        raise ValueError(
            f"labels needs a 0 or 1 for each of the {len(task)} examples, and has {odd}."
        )
    return samples.given(runner, task, posed, [bool(value) for value in read])


def _doubts(found: samples.Samples, table: pd.DataFrame) -> list[str]:
    dropped = [f"{len(found.dropped)} empty answers were dropped."] * bool(len(found.dropped))
    if "label" not in table:
        return dropped
    return dropped + samples.label_doubts(found.labels, table.get("cut_off"))
