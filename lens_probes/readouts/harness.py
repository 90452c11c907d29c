"""A model for lm-eval, so that any of its tasks runs under any intervention."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from lm_eval.api.model import LM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from lens_probes.data.example import Example
from lens_probes.data.tokens import Item
from lens_probes.engine.decoding import decode
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.interventions.conditions import InterventionLike, as_condition
from lens_probes.jobs.pieces import compute
from lens_probes.models.network import Model
from lens_probes.readouts.likelihood import likelihoods


class HarnessModel(LM):
    """Follows the tokenisation and truncation of lm-eval's own Hugging Face back end."""

    def __init__(
        self, model: Model, intervention: InterventionLike | None, **options: Unpack[RunOptions]
    ) -> None:
        super().__init__()
        self.runner = Runner(model, "hugging_face", **options)
        self.conditions = [() if intervention is None else as_condition(intervention)]
        self.runner.plans(self.conditions)
        self.encoder, self.max_length = self.runner.encoder, self.runner.net.n_ctx

    @property
    def tokenizer_name(self) -> str:
        return self.runner.net.name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.encoder.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return str(
            self.encoder.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        )

    def loglikelihood(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        return self._score(
            [
                self.encoder.pair(Example(context), context, rest, f"request {i}")
                for i, (context, rest) in enumerate(pairs)
            ]
        )

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        items, owners = [], []
        for index, request in enumerate(requests):
            windows = get_rolling_token_windows(
                self.encoder.document(request.args[0]), self.encoder.start, self.max_length, 1
            )
            for context, targets in map(make_disjoint_window, windows):
                items.append(Item.of(context, f"request {index}").scoring(targets))
                owners.append(index)
        totals = [0.0] * len(requests)
        for index, (log_prob, _greedy) in zip(owners, self._score(items), strict=True):
            totals[index] += log_prob
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            alike[_generation_settings(request.args[1])].append(index)
        texts = [""] * len(requests)
        for (stop, length, temperature), indices in alike.items():
            if length >= self.max_length:
                raise ValueError(
                    f"max_gen_toks={length} leaves no room in the context of {self.max_length}."
                )
            prompts = [
                self.encoder.literal(requests[index].args[0])[length - self.max_length :]
                for index in indices
            ]
            items = [
                replace(Item.of(ids, f"request {i}"), draw=i)
                for i, ids in zip(indices, prompts, strict=True)
            ]
            found = compute(
                self.runner,
                decode,
                items,
                self.conditions,
                max_new_tokens=length,
                stop=stop,
                temperature=temperature,
            )
            for index, tokens in zip(indices, found["tokens"][0], strict=True):
                text = self.encoder.tokenizer.decode(
                    tokens[tokens >= 0].tolist(), skip_special_tokens=True
                )
                texts[index] = text[
                    : min((text.index(mark) for mark in stop if mark in text), default=None)
                ]
        return texts

    def _score(self, items: Sequence[Item]) -> list[tuple[float, bool]]:
        if not items:
            return []
        arrays = compute(
            self.runner,
            likelihoods,
            [item.truncated(self.max_length) for item in items],
            self.conditions,
        )
        return list(
            zip(arrays["log_prob"][0].tolist(), (arrays["rank"][0] == 1).tolist(), strict=True)
        )


def _generation_settings(given: dict[str, Any]) -> tuple[tuple[str, ...], int, float]:
    settings = dict(given)
    until = settings.pop("until", None) or []
    length = settings.pop("max_gen_toks", settings.pop("max_new_tokens", 256))
    temperature = float(settings.pop("temperature", 1.0 if given.get("do_sample") else 0.0))
    if not settings.pop("do_sample", True):
        temperature = 0.0
    if unknown := {
        key: value
        for key, value in settings.items()
        if (key, value) not in (("top_p", 1), ("num_beams", 1))
    }:
        raise ValueError(
            f"Generation here is greedy or by temperature, and cannot honour {unknown}."
        )
    return (
        tuple(mark for mark in ([until] if isinstance(until, str) else until) if mark),
        length,
        temperature,
    )
