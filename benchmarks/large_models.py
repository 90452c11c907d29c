"""`python -m benchmarks.large_models` estimates times for 8B and 70B models. It needs LENS_PROBES_DATA.

The engine's work is counted, as tokens through one block, on a narrow random model of the same
depth. That count is multiplied by the real block's operations, and divided by an assumed rate.
"""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import lens_probes as lp
from benchmarks.measuring import GPT2

RATE = 300e12  # Operations a second that one GPU is assumed to sustain in bfloat16.
SHAPES = {"8B": (32, 32, 4096, 14336), "70B": (80, 64, 8192, 28672)}  # Llama 3, with 8 KV heads.
FULL_SIZES = {
    "boolq": 3270,
    "rte": 277,
    "winogrande": 1267,
    "arc_challenge": 1172,
    "openbookqa": 500,
}


def narrow(layers: int) -> Any:
    config = LlamaConfig(
        vocab_size=50257,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=layers,
        num_attention_heads=1,
    )
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
        model = lp.load_model(folder)
        lp.evaluate(model, "capitals", limit=1)  # While the tokenizer's folder is still there.
    return model


def block_tokens(model: Any, work: Callable[[], Any]) -> int:
    counts: list[int] = []
    with ExitStack() as stack:
        for block in model.blocks:
            down = block.mlp.out.original_component
            stack.enter_context(
                down.register_forward_pre_hook(lambda m, a: counts.append(a[0].shape[:-1].numel()))
            )
        work()
    return sum(counts)


def counts(layers: int, heads: int) -> dict[str, float]:
    model, prompts = (
        narrow(layers),
        lp.load_task(
            "nq_open", limit=100, template="Answer this question in a few words. {prompt}"
        ),
    )
    questions = lp.load_task("trivia_qa", limit=40)
    return {
        "Exact sweep, 100 prompts": heads
        * block_tokens(model, lambda: lp.sweep_heads(model, prompts)),
        "Five standard tasks in full, one condition": sum(
            size / 50 * block_tokens(model, lambda name=name: lp.evaluate(model, name, limit=50))
            for name, size in FULL_SIZES.items()
        ),
        "Pathways, 4 × 2,000 questions": 8000
        / 40
        * block_tokens(
            model,
            lambda: lp.pathways(
                model, questions, max_new_tokens=6, correct=lambda e, text: len(e.text) % 2 == 0
            ),
        ),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(
        "| Model | Work | Tokens through a block | PFLOP | Minutes on one GPU |\n|---|---|---|---|---|"
    )
    for name, (layers, heads, width, hidden) in SHAPES.items():
        per_token = 2 * width * (2 * width + 2 * 1024 + 3 * hidden)
        for work, count in counts(layers, heads).items():
            total = count * per_token
            print(
                f"| {name} | {work} | {count:.2g} | {total / 1e15:.3g} | {total / RATE / 60:.1f} |"
            )
