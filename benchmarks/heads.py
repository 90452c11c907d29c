"""Head sweeps and searches against a batched `run_with_hooks` loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import lens_probes as lp
from benchmarks.measuring import GPT2, SMOL, Timing, load, report, timed

EVERYWHERE = slice(None)


def loop(
    model: Any, examples: Sequence[lp.Example], metric: str, at: slice | int = EVERYWHERE
) -> Callable[[Sequence[lp.Head]], Tensor]:
    """The baseline: one batched pass for each head, which returns each prompt's metric."""
    tokenizer = model.tokenizer
    if isinstance(examples[0].prompt, str):
        rows = [model.to_tokens(example.prompt)[0] for example in examples]
    else:
        texts = [
            tokenizer.apply_chat_template(e.prompt, tokenize=False, add_generation_prompt=True)
            for e in examples
        ]
        rows = [model.to_tokens(text, prepend_bos=False)[0] for text in texts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    index, last = torch.arange(len(rows)), torch.tensor([len(row) - 1 for row in rows])
    with torch.no_grad():
        clean = model(tokens)[index, last].log_softmax(-1)
    if metric == "logit_diff":
        gold = [model.to_single_token(" " + e.answers[0]) for e in examples]
        other = [model.to_single_token(" " + e.choices[1 - e.gold]) for e in examples]

    def zero(z: Tensor, hook: Any, head: int) -> Tensor:
        z[:, at, head] = 0
        return z

    def run(heads: Sequence[lp.Head]) -> Tensor:
        values = []
        for layer, head in heads:
            hooks = [(f"blocks.{layer}.attn.hook_z", partial(zero, head=head))]
            logits = model.run_with_hooks(tokens, fwd_hooks=hooks)[index, last]
            if metric == "kl":
                values.append((clean.exp() * (clean - logits.log_softmax(-1))).sum(-1))
            else:
                values.append(logits[index, gold] - logits[index, other])
        return torch.stack(values)

    return run


def baseline(
    model: Any,
    examples: Sequence[lp.Example],
    metric: str,
    exact: lp.Result,
    count: int = 8,
    at: slice | int = EVERYWHERE,
) -> Timing:
    """Time the loop on a sample of a sweep's measured heads, per head, and check that they agree."""
    measured = exact.rows.query("not estimated")
    heads = sorted(set(zip(measured["layer"], measured["head"], strict=True)))
    sample = [lp.Head(*heads[i]) for i in np.linspace(0, len(heads) - 1, count).astype(int)]
    run = loop(model, examples, metric, at)
    timing = timed(lambda: run(sample))
    ours = [measured["value"][measured["condition"] == str(head)] for head in sample]
    np.testing.assert_allclose(np.array(ours), timing.output.numpy(), atol=1e-3)
    return Timing(None, timing.seconds / count, timing.peak_gb)


def prompts(model: Any, count: int, shared: int) -> list[lp.Example]:
    """16 tokens each. The first `shared` are the same in all, and no others."""
    model.cfg.default_prepend_bos = False
    words = [
        word
        for word in map(model.tokenizer.decode, range(1000, 6000))
        if word[0] == " " and word[1:].isalpha()
    ]
    rng = np.random.default_rng(0)
    prefix = "".join(rng.choice(words, shared))
    texts = [prefix + words[i] + "".join(rng.choice(words, 15 - shared)) for i in range(count)]
    assert all(model.to_tokens(text).shape[1] == 16 for text in texts)
    return [lp.Example(text) for text in texts]


def exact(
    name: str,
    model: Any,
    examples: Sequence[lp.Example],
    heads: Sequence[lp.Head] | None = None,
    count: int = 8,
    at: slice | int = EVERYWHERE,
) -> None:
    ablate = partial(lp.scale_heads, positions=at if isinstance(at, int) else None)
    sweep = partial(lp.sweep_heads, model, examples, heads=heads, ablate=ablate)
    ours = timed(sweep)
    before = baseline(model, examples, "kl", ours.output, count, at)
    ours = min(ours, timed(sweep))
    theirs = min(before, baseline(model, examples, "kl", ours.output, count, at))
    report(name, ours, theirs, scale=len(ours.output.heads))


def sweep(backend: str = "bridge") -> None:
    model = load(GPT2, backend=backend)
    exact(f"Exact sweep, gpt2 ({backend}), 32 × 16 tokens", model, prompts(model, 32, 0))


def sweep_last() -> None:
    model = load(GPT2)
    exact("The same, at the last token only", model, prompts(model, 32, 0), at=-1)


def sweep_shared() -> None:
    model = load(GPT2)
    exact("The same, first half shared", model, prompts(model, 32, 8))


def sweep_chat() -> None:
    questions = lp.load_task("capital_questions", limit=32, chat=True)
    heads = [lp.Head(layer, head) for layer in range(1, 32, 4) for head in (0, 5, 10)]
    exact("SmolLM2, 32 chat questions, 24 heads", load(SMOL), questions, heads, count=3)


def screen() -> None:
    model, ioi = load(GPT2), lp.load_task("ioi", limit=64)
    for metric in ("logit_diff", "kl"):
        screened = partial(lp.sweep_heads, model, ioi, metric=metric, screen=16)
        ours = timed(screened)
        before = baseline(model, ioi, metric, ours.output, 4)
        truth = lp.sweep_heads(model, ioi, metric=metric)
        found = len(set(ours.output.heads[:10]) & set(truth.heads[:10]))
        ours = min(ours, timed(screened))
        theirs = min(before, baseline(model, ioi, metric, ours.output, 4))
        report(
            f"`screen=16`, 64 IOI prompts, `{metric}`",
            ours,
            theirs,
            scale=144,
            note=f"{found} of the top 10",
        )


def search() -> None:
    model, ioi = load(GPT2), lp.load_task("ioi", limit=32)
    lp.sweep_heads(model, ioi, screen=1)  # A process's first large gradient pass is slow.
    for metric in ("logit_diff", "kl"):
        greedy = partial(lp.search_heads, model, ioi, k=5, metric=metric, random_draws=0)
        ours = timed(partial(greedy, screen=8))
        effects = [result.summary()["delta"].iloc[-1] for result in (ours.output, greedy())]
        theirs = baseline(
            model,
            ioi,
            metric,
            lp.sweep_heads(model, ioi, metric=metric, heads=ours.output.heads),
            5,
        )
        note = f"{effects[0] / effects[1]:.0%} of the exact effect"
        report(
            f"Search, k = 5, `screen=8`, 32 IOI prompts, `{metric}`",
            ours,
            theirs,
            scale=sum(range(140, 145)),
            note=note,
        )


def scaling() -> None:
    model, heads = load(GPT2), [lp.Head(layer, 0) for layer in range(12)]
    few, many = (
        timed(partial(lp.sweep_heads, model, prompts(model, count, 0), heads=heads))
        for count in (64, 640)
    )
    note = f"time × {many.seconds / few.seconds:.1f}, memory × {many.peak_gb / few.peak_gb:.2f}"
    report("640 prompts against ten times 64, 12 heads", many, few, scale=10, note=note)
