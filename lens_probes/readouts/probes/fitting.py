"""One linear probe per layer."""

from __future__ import annotations

import datetime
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
from lens_probes.engine.entry import uses_model
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.interventions.positions import Where
from lens_probes.models import identity
from lens_probes.models.network import Model
from lens_probes.public import public
from lens_probes.readouts.answers import matches
from lens_probes.readouts.generation import Judge, pose, style_for
from lens_probes.readouts.probes import classifiers, samples
from lens_probes.readouts.probes.classifiers import CrossValidated
from lens_probes.readouts.record import long_form, name_of, record
from lens_probes.results import storage
from lens_probes.results.clusters import ClusterBy
from lens_probes.results.intervals import auroc
from lens_probes.results.result import Result, as_stored, from_stored, load_result

LabelSource = Sequence[bool | int] | str | None
_TRUTH = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}


@dataclass(frozen=True, eq=False, repr=False)
class Probes:
    """Probes fitted on all the examples, and the cross-validated `result` that says how good they are.

    Attributes:
        weights: Each layer's weights on the raw activation, then its bias.
        settings: How prompts were posed and where they were read. `predict` does the same.

    >>> examples = lp.load_task("capitals", limit=20)
    >>> probes = lp.fit_probes(model, examples, labels=[0, 1] * 10, position="last")
    >>> predicted = probes.predict(model, examples[:4]).rows["p_probe"]
    >>> lp.load_probes(probes.save("probes")).weights.shape == probes.weights.shape
    True
    """

    weights: Float[np.ndarray, "layer d_model+1"]
    settings: dict[str, Any]
    made_with: dict[str, Any]
    result: Result

    @property
    def rows(self) -> pd.DataFrame:
        return self.result.rows

    @public
    def summary(self, *, cluster: ClusterBy = None) -> pd.DataFrame:
        """The AUROC of each layer's probe on unseen folds, beside the baselines.

        `cluster` is as in `Result.summary`.
        """
        return self.result.summary(cluster=cluster)

    @public
    def plot(
        self, metric: str | None = None, *, by: str | None = None, cluster: ClusterBy = None
    ) -> go.Figure:
        """Each layer's AUROC. The arguments are those of `Result.plot`."""
        return self.result.plot(metric, by=by, cluster=cluster)

    @uses_model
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
        `bos` and `chat_options` are those that the probes were fitted with, unless given.

        >>> examples = lp.load_task("capitals", limit=24)
        >>> probes = lp.fit_probes(model, examples[:20], labels=[0, 1] * 10, position="last")
        >>> result = probes.predict(model, examples[20:], labels=[0, 1, 0, 1])
        """
        runner, task = _runner_as_fitted(model, self.settings, options), as_task(examples)
        identity.require_same(runner.net, self.made_with, "These probes")
        if self.weights.shape != (runner.net.n_layers, runner.net.cfg.d_model + 1):
            raise ValueError(f"These probes are damaged: their shape is {self.weights.shape}.")
        if self.settings["labels"] == "generated" and labels is not None:
            raise ValueError(
                "These probes read the model's own answers, which labels= cannot describe. Use "
                "correct=."
            )
        can_be_judged = correct is not matches or all(example.answers for example in task)
        judge: Judge = correct if can_be_judged else lambda example, text: False
        probed = _samples(runner, task, self.settings, labels, judge)
        table = _with_p_true(runner, probed)
        if not can_be_judged and labels is None:
            table = table.drop(columns="label", errors="ignore")
        site, position = self.settings["site"], self.settings["position"]
        features = samples.features(runner, probed.items, site, position)
        rows = long_form(
            [table, {"layer": range(len(self.weights))}],
            p_probe=classifiers.predict(self.weights, features),
        )
        tables, doubts = {"dropped": probed.dropped}, _doubts(probed, table)
        settings = self.settings | _how_fed(runner)
        return record("probes", rows, runner, [task], {}, settings, tables=tables, doubts=doubts)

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


@uses_model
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
    balance: bool = False,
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
        balance: Keep as many examples of one label as of the other, by a draw with `seed`.
            `tables["balance"]` then has the counts, and the model's accuracy, before that.

    >>> examples = lp.load_task("capitals", limit=20)
    >>> is_long = [len(example.answers[0]) > 6 for example in examples]
    >>> figure = lp.fit_probes(model, examples, labels=is_long).plot()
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
        "labels": "generated" if labels is None else "given",
        "correct": name_of(correct),
        "seed": seed,
        "balance": balance,
        **_how_fed(runner),
    }
    unbalanced = _samples(runner, task, settings, labels, correct)
    probed = samples.balanced(unbalanced, seed) if balance else unbalanced
    fold = classifiers.split(probed.task, probed.labels, folds, seed, task.name)
    features = samples.features(runner, probed.items, site, position)

    shuffled = classifiers.shuffle(probed.labels, fold, seed)
    p_probe = CrossValidated.fit(features, probed.labels, fold, c).predict(features)
    p_shuffled = CrossValidated.fit(features, shuffled, fold, c).predict(features)
    axes: Any = [
        _with_p_true(runner, probed).assign(fold=fold, label_shuffled=shuffled),
        {"layer": range(runner.net.n_layers)},
    ]
    tables = {"dropped": probed.dropped}
    findings = [_held_out_finding(features, probed, fold, c, p_probe)]
    if balance:
        tables["balance"] = samples.balance_table(unbalanced, probed)
        findings.append(samples.balance_finding(tables["balance"]))
    doubts = _doubts(probed, probed.table) + samples.one_sided_doubts(probed.labels)
    if position == "answer":
        doubts += samples.leak_doubts(probed)
    result = record(
        "probes",
        long_form(axes, p_probe=p_probe, p_shuffled=p_shuffled),
        runner,
        [task],
        {},
        settings,
        tables=tables,
        findings=findings,
        doubts=doubts,
    )
    weights = classifiers.fit_layers(features, probed.labels, c)
    return Probes(weights, settings, identity.signature(runner.net), result)


@public
def load_probes(folder: str | Path) -> Probes:
    """Open what `Probes.save` wrote.

    >>> probes = lp.fit_probes(model, lp.load_task("capitals", limit=20), labels=[0, 1] * 10)
    >>> lp.load_probes(probes.save("probes")).settings["site"]
    'resid'
    """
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


def _how_fed(runner: Runner) -> dict[str, Any]:
    encoder = runner.encoder
    return {
        "bos": runner.bos,
        "chat_model": encoder.is_chat_model,
        "chat_options": encoder.chat_options,
    }


def _runner_as_fitted(model: Model, settings: dict[str, Any], options: RunOptions) -> Runner:
    """A runner that feeds prompts as they were fed to fit the probes, unless `options` differ."""
    options.setdefault("bos", settings["bos"])
    if "chat_options" in settings and options.get("chat_options") is None:
        is_chat_model = settings.get("chat_model", True)
        options["chat_options"] = settings["chat_options"] if is_chat_model else False
    runner = Runner(model, "hugging_face", **options)
    if options.get("chat_options") is None and runner.encoder.is_chat_model:
        # Release 0.1.0 set no variables: thinking was as the template has it, and the date today's.
        runner.encoder.chat_options = {"strftime_now": datetime.date.today().isoformat()}
    return runner


def _with_p_true(runner: Runner, probed: samples.Samples) -> pd.DataFrame:
    """The samples' table, and the baseline P(True) if the answers are the model's own."""
    if "answer" not in probed.table:
        return probed.table
    return probed.table.assign(p_true=samples.p_true(runner, probed))


def _samples(
    runner: Runner, task: Task, settings: dict[str, Any], labels: LabelSource, correct: Judge
) -> samples.Samples:
    posed = pose(runner, task, settings["ask"], settings["template"])
    if settings["position"] != "answer":
        Where.of(settings["position"]).check(runner.encoder.prompts([posed]))
    if settings["labels"] == "generated":
        return samples.answered(
            runner, task, posed, correct=correct, max_new_tokens=settings["max_new_tokens"]
        )
    return samples.given(runner, task, posed, None if labels is None else _as_labels(labels, task))


def _as_labels(source: Sequence[bool | int] | str, task: Task) -> list[bool]:
    """From a list, or from each example's `meta`, where a file may have left them as text."""
    values: list[Any] = (
        [example.meta.get(source) for example in task] if isinstance(source, str) else list(source)
    )
    requirement = f"labels needs a 0 or 1 for each of the {len(task)} examples"
    labels = []
    for value in values:
        text = str(value.item() if hasattr(value, "item") else value).strip().lower()
        if text not in _TRUTH:
            raise ValueError(f"{requirement}, and has the value {value!r}.")
        labels.append(_TRUTH[text])
    if len(labels) != len(task):
        raise ValueError(f"{requirement}, and has {len(labels)} labels.")
    return labels


def _held_out_finding(
    features: classifiers.Features,
    probed: samples.Samples,
    fold: np.ndarray,
    c: float,
    p_probe: Float[np.ndarray, "example layer"],
) -> str:
    """The score when the layer too is chosen without the test fold."""
    layer = classifiers.choose_layers(features, probed.labels, fold, c)
    scores = p_probe[np.arange(len(fold)), layer]
    value, low, high = auroc(probed.labels, scores, cluster=probed.questions)
    conclusion = "is better than chance" if low > 0.5 else "is not clearly better than chance"
    return (
        f"At the layer chosen on each split's training folds ({', '.join(map(str, np.unique(layer)))}), "
        f"the AUROC is {value:.2f} ({low:.2f} to {high:.2f}). So, allowing for the choice among "
        f"{features.shape[1]} layers, the probe {conclusion}."
    )


def _doubts(probed: samples.Samples, table: pd.DataFrame) -> list[str]:
    doubts = []
    if n_empty := (probed.dropped["reason"] != samples.BALANCING).sum():
        doubts.append(f"{n_empty} empty answers were dropped.")
    if "label" in table:
        doubts += samples.label_doubts(probed.labels, table.get("cut_off"))
    return doubts
