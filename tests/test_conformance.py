"""Every feature on every architecture and model class: it equals plain Hugging Face, or is refused.

`python -m tests.test_conformance` prints the support table of the docs from REFUSED, which these
tests hold to the truth in both directions.
"""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch

import lens_probes as lp
from lens_probes.engine.runner import Runner
from tests import literal_pruning, oracle, tiny

FEATURES = {
    "lens": ["lens"],
    "mid lens": ["mid"],
    "edits at z": [f"{kind} z" for kind in ("scale", "mean", "layer_mean", "resample")],
    "scale at q": ["scale q"],
    "other edits at q": [f"{kind} q" for kind in ("mean", "layer_mean", "resample")],
    "knockout": ["knockout"],
    "after softmax": ["after_softmax"],
    "pruning": ["magnitude", "wanda", "sparsegpt"],
    "generation": ["generation"],
    "fast = plain": ["fast"],
}
NOT_HOOKED = ("gemma2", "gemma3_text", "olmo2")
REFUSED = {  # (architecture, model class or None for both, feature): words of the error.
    ("gpt_neox", None, "mid lens"): "side by side",
    ("gptj", None, "mid lens"): "side by side",
    ("olmo2", None, "other edits at q"): "all heads together",
    ("mixtral", None, "pruning"): "experts",
}
NAMES = dict(
    zip(
        tiny.ARCHITECTURES,
        [
            "GPT-2",
            "GPT-NeoX",
            "GPT-J",
            "OPT",
            "BLOOM",
            "Llama",
            "Mistral",
            "Qwen2",
            "Qwen3",
            "Gemma 2",
            "Gemma 3",
            "Phi-3",
            "OLMo 2",
            "Mixtral",
        ],
        strict=True,
    )
)


def refusal(architecture, backend, feature):
    return REFUSED.get((architecture, None, feature)) or REFUSED.get(
        (architecture, backend, feature)
    )


def scores(model, examples, intervention, **options):
    rows = lp.evaluate(model, examples, {"edit": intervention}, bos=False, **options).rows
    clean, edited = (
        np.concatenate(own["loglikelihoods"].tolist()) for _, own in rows.groupby("condition")
    )
    assert np.abs(clean - edited).max() > 2e-3, "the edit must matter, or agreeing means nothing"
    return edited


def check_lens(model, hf, examples, site):
    rows = lp.logit_lens(model, examples, site="post" if site == "lens" else site, bos=False).rows
    for index, example in enumerate(examples):
        ids = oracle.encode(hf, example.prompt)
        target = oracle.encode(hf, f"{example.prompt} {example.answers[0]}")[len(ids)]
        with contextlib.ExitStack() as stack:
            expected = []
            for layer in range(tiny.LAYERS):
                if site == "mid":  # A block whose MLP adds nothing ends at its middle.
                    last = oracle.part(hf, layer, ("mlp", "fc2"))
                    stack.enter_context(
                        last.register_forward_hook(
                            lambda m, a, out: a[1] if len(a) > 1 else 0 * out
                        )
                    )
                expected.append(oracle.decode(hf, oracle.residuals(hf, ids)[layer, -1]))
                stack.close()
        own, expected = rows[rows["example"] == index], torch.stack(expected)
        np.testing.assert_allclose(np.log(own["prob"]), expected[:, target], atol=1e-4)
        assert own["rank"].tolist() == (1 + (expected > expected[:, target, None]).sum(-1)).tolist()


def check_head_edit(model, hf, examples, kind, site):
    heads, donor = (
        [(1, 0), (1, 3)],
        "When John and Mary went to the shop , John gave a drink to Mary",
    )
    reference = oracle.activations(hf, 1, site, oracle.encode(hf, donor))
    where = {"site": site, "positions": [1, 2, "last"]}
    edit = {
        "scale": lambda: lp.scale_heads(heads, 0.25, **where),
        "mean": lambda: lp.mean_heads(heads, reference=[donor], **where),
        "layer_mean": lambda: lp.layer_mean_heads(heads, **where),
        "resample": lambda: lp.resample_heads(heads, reference=[donor], **where),
    }[kind]()
    found, expected = scores(model, examples, edit), []
    for example in examples:

        def change(x, last=len(oracle.encode(hf, example.prompt)) - 1):  # noqa: B008
            old = x.clone()
            for p in {1, 2, last}:
                for h in (0, 3):
                    donated = reference[min(p, len(reference) - 1), h]
                    x[p, h] = {
                        "scale": old[p, h] / 4,
                        "mean": reference[:, h].mean(0),
                        "layer_mean": old[p].mean(0),
                        "resample": donated,
                    }[kind]

        with (
            oracle.editing_z(hf, 1, change)
            if site == "z"
            else oracle.editing_q(hf, 1, change, after_norm=kind == "scale")
        ):
            expected += oracle.choice_scores(hf, example)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def check_knockout(model, hf, examples):
    found = scores(model, examples, lp.knockout([1, 2], layers=[0, 2]))
    with oracle.blocking(hf, [1, 2], [0, 2]):
        np.testing.assert_allclose(
            found, [s for e in examples for s in oracle.choice_scores(hf, e)], atol=2e-4
        )


def check_after_softmax(model, hf, examples, monkeypatch):
    found = scores(model, examples, lp.knockout([1, 2], when="after_softmax"))
    softmax = torch.nn.functional.softmax

    def zeroing(x, *args, **kwargs):
        pattern = softmax(x, *args, **kwargs)
        if x.ndim == 4:
            pattern[..., 2:, 1] = pattern[..., 3:, 2] = 0
        return pattern

    monkeypatch.setattr(torch.nn.functional, "softmax", zeroing)
    np.testing.assert_allclose(
        found, [s for e in examples for s in oracle.choice_scores(hf, e)], atol=2e-4
    )


def check_pruning(model, hf, examples, tokens, method):
    found = scores(model, examples, lp.prune(model, method, calibration=tokens))
    literal_pruning.prune(hf, method, tokens, 0.5)
    np.testing.assert_allclose(
        found, [s for e in examples for s in oracle.choice_scores(hf, e)], atol=5e-3
    )


def check_generation(model, hf, examples):
    assert Runner(model).checks.caches()
    rows = lp.generate(
        model, examples, {"blocked": lp.knockout([2])}, max_new_tokens=6, bos=False
    ).rows
    prompts = [oracle.encode(hf, example.prompt) for example in examples]
    expected = [oracle.greedy(hf, ids, 6) for ids in prompts]
    with oracle.blocking(hf, [2]):
        expected += [oracle.greedy(hf, ids, 6) for ids in prompts]
    assert rows["token_ids"].tolist() == expected


def check_fast(model, examples):
    assert Runner(model).checks.fast()
    fast, plain = (
        lp.sweep_heads(model, examples, metric="loss", fast=own).rows["value"]
        for own in (True, False)
    )
    assert fast.nunique() > len(examples)
    np.testing.assert_allclose(fast, plain, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The intact model", "ignore:.*no reference prompt")
@pytest.mark.parametrize(
    ("feature", "case"), [(feature, case) for feature, cases in FEATURES.items() for case in cases]
)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_cell(architecture, backend, feature, case, load, folder_of, examples, tokens, monkeypatch):
    if backend == "hooked" and architecture in NOT_HOOKED:
        with pytest.raises(ValueError, match="backend='bridge'"):
            load(architecture, backend)
        return
    model, hf, examples = (
        load(architecture, backend),
        tiny.plain(folder_of(architecture)),
        examples[1:],
    )
    words = refusal(architecture, backend, feature)
    with pytest.raises(ValueError, match=words) if words else contextlib.nullcontext():
        if case in ("lens", "mid"):
            check_lens(model, hf, examples, case)
        elif " " in case:
            check_head_edit(model, hf, examples, *case.split())
        elif feature == "pruning":
            check_pruning(model, hf, examples, tokens, case)
        elif case == "after_softmax":
            check_after_softmax(model, hf, examples, monkeypatch)
        elif case == "fast":
            check_fast(model, examples)
        else:
            {"knockout": check_knockout, "generation": check_generation}[case](model, hf, examples)


def support_table():
    lines = ["| | " + " | ".join(FEATURES) + " |", "|---" * (len(FEATURES) + 1) + "|"]
    for architecture, name in NAMES.items():
        classes = {"B": "bridge"} | ({} if architecture in NOT_HOOKED else {"H": "hooked"})
        cells = [
            " ".join(k for k, own in classes.items() if not refusal(architecture, own, feature))
            or "refused"
            for feature in FEATURES
        ]
        lines.append(f"| {name} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


def test_the_docs_show_this_table():
    assert support_table() in (Path(__file__).parents[1] / "docs" / "models.md").read_text("utf-8")


if __name__ == "__main__":
    print(support_table())
