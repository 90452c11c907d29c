"""How long will a study take? Count its work, and time one batch."""

from __future__ import annotations

import inspect
import time
from collections.abc import Mapping
from typing import Any

import pandas as pd

from lens_probes.data.example import Task
from lens_probes.data.tokens import Item
from lens_probes.engine.batches import Batch, group
from lens_probes.engine.runner import Runner
from lens_probes.models import weights
from lens_probes.models.loading import load_model
from lens_probes.readouts.likelihood import text_windows
from lens_probes.study_files.reading import ANALYSES, INTERVENTIONS, Entry
from lens_probes.study_files.running import Study

_PRUNING_PASSES = {"magnitude": 0.0, "wanda": 1.7, "sparsegpt": 3.0}


def estimate(study: Study) -> pd.DataFrame:
    """For each model and step: the work in tokens through the whole model, minutes and memory.

    It is rough: expect the time to be right within a factor of two.
    """
    records = []
    for label, loading in study.models.items():
        runner = Runner(load_model(**loading))
        net, rate = runner.net, _tokens_a_second(runner)
        model_bytes = sum(p.numel() * p.element_size() for p in net.model.parameters())
        # Each block's input and the widest activation for a batch, and the logits held at a time.
        batch_bytes = 4 * (
            runner.budget * net.cfg.d_model * (net.n_layers + 24) + 512 * net.cfg.d_vocab
        )
        held = 0
        for name, entry in (study.interventions | study.analyses).items():
            defaults = inspect.signature((ANALYSES | INTERVENTIONS)[entry["kind"]]).parameters
            settings = {key: parameter.default for key, parameter in defaults.items()} | entry
            methods = [
                own
                for own in [
                    settings.get("method"),
                    *settings.get("pruning", ()),
                    *settings.get("methods", ())[:1],
                ]
                if own in _PRUNING_PASSES
            ]
            pruned = len(methods) * weights.block_size(net) * net.dtype.itemsize
            held += pruned * (name in study.interventions)
            extra = pruned * (name not in study.interventions) + _feature_bytes(runner, settings)
            if tokens := _work(runner, settings):
                records.append(
                    (
                        label,
                        name,
                        entry["kind"],
                        round(tokens),
                        tokens / rate / 60,
                        (model_bytes + batch_bytes + held + extra) / 2**30,
                    )
                )
    return pd.DataFrame(
        records, columns=["model", "step", "kind", "tokens", "minutes", "memory_gb"]
    )


def _tokens_a_second(runner: Runner) -> float:
    length = min(64, runner.net.n_ctx)
    items = [
        Item.of([3 + row] * length) for row in range(max(1, min(runner.budget // length, 128) // 2))
    ]
    plans = runner.plans([()])
    runner.route(plans)
    start = time.perf_counter()
    runner.measure(items, plans, lambda state: {"top": state.per_read(state.logits().amax(-1))})
    return len(items) * length / (time.perf_counter() - start)


def _tasks(value: Any) -> list[Task]:
    if isinstance(value, Task):
        return [value]
    return [
        task
        for own in (value.values() if isinstance(value, Mapping) else value or ())
        for task in _tasks(own)
    ]


def _data(settings: Entry) -> list[Task]:
    return _tasks(settings.get("examples") or settings.get("questions") or settings.get("tasks"))


def _feature_bytes(runner: Runner, settings: Entry) -> int:
    copies = {"pathways": 2, "fit_probes": 1}.get(settings["kind"], 0)
    return (
        4
        * copies
        * max(map(len, _data(settings)), default=0)
        * runner.net.n_layers
        * int(runner.net.cfg.d_model)
    )


def _tokens(runner: Runner, tasks: list[Task], limit: int | None = None) -> float:
    """Tokens to compute for one pass over the tasks, judged from their first examples."""
    total = 0.0
    for task in (task[:limit] for task in tasks):
        sample, encoder = task[:64], runner.encoder
        items = [
            item
            for e in sample
            for item in (encoder.answers(e, e.choices, "") if e.choices else [encoder.prompt(e)])
        ]
        packings = [
            Batch([items[i] for i in own], share=True).packing
            for own in group(items, runner.budget, share=True)
        ]
        total += (
            sum(len(packing.place) for packing in packings if packing) * len(task) / len(sample)
        )
    return total


def _work(runner: Runner, settings: Entry) -> float:
    net, kind, get = runner.net, settings["kind"], settings.get
    tokens, count = (
        _tokens(runner, _data(settings), get("limit")),
        sum(len(task[: get("limit")]) for task in _data(settings)),
    )
    head = net.cfg.d_model * net.cfg.d_vocab / weights.block_size(net)  # An unembedding, in tokens.
    conditions = 1 + len(get("interventions") or get("pruned") or ())
    # In passes. A head costs half of one; a screen adds its gradient, and its trial on 1 prompt in 32.
    screen = get("screen")
    sweep = 1 + (
        len(net.heads) / 2 if screen is None else 3 + screen / 2 + (net.n_heads + screen) / 32
    )
    calibration = get("samples", 0) * (get("length") or min(net.n_ctx, 2048))
    text = 0.0
    if get("text") is not None:
        *_, protocol = text_windows(runner, settings["text"], get("window"), get("max_windows"))
        text = protocol["tokens_scored"] * (1 + head)
    answers = count * get("max_new_tokens", 0) * (1 + head)  # Slower per token, but most end early.

    def pruning(methods: Any) -> float:
        return float(sum(_PRUNING_PASSES.get(method, 0) for method in methods) * calibration)

    if kind == "compare":
        lines = (
            4 * (len(get("heads") or ()) + len(get("prompts") or ())) + 2 * settings["random_draws"]
        )
        search = 4 * settings["max_heads"] * sweep * _tokens(runner, _tasks(get("prompts")))
        return float(
            pruning(settings["pruning"])
            + search
            + tokens * (1 + len(settings["pruning"]) + 0.75 * lines * settings["max_heads"])
        )
    if kind == "sweep_sparsity":
        return len(settings["sparsities"]) * (
            pruning(settings["methods"]) + len(settings["methods"]) * (tokens + text)
        )
    lens = tokens + count * net.n_layers * head
    work = {
        "prune": pruning([get("method")]),
        "logit_lens": conditions * lens,
        "evaluate": conditions * tokens * (1 + head / 4),
        "perplexity": conditions * text,
        "generate": conditions * (tokens + answers),
        "fit_probes": 4 * tokens + answers,
        "pathways": 11 * (tokens + 8 * count) + 2 * answers,
        "sweep_heads": sweep * tokens,
        "search_heads": get("k", 0) * (sweep + get("random_draws", 0)) * tokens,
        "inspect_pruning": conditions * (sweep * tokens + 2 * lens),
        "attribute_logits": (sweep + net.n_layers) * tokens,
        "sweep_knockout": tokens
        * net.n_layers
        * 0.6
        * (len(settings["keys"]) if isinstance(get("keys"), dict) else 1),
    }
    return float(work.get(kind, 0))
