"""`chat_options` reaches the model by every route, and only what follows the thinking is judged."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import lens_probes as lp
from lens_probes.jobs.clusters import cluster
from tests import tiny

CASE = json.loads((Path(__file__).parents[1] / "cases" / "thinking.json").read_text())
TEMPLATE = "{{ strftime_now('%Y') }}" + CASE["chat_template"]
TURNS = [{"role": "user", "content": "The capital of Peru"}]
CHAT = lp.Example(TURNS, ["Lima"], spans={"subject": "Peru"})
USER = "<s>user\nThe capital of Peru</s>\n<s>assistant\n"
# The options, and the text that they give.
RENDERED = [
    (None, f"2024{USER}<think>\n\n</think>\n\n"),
    ({"enable_thinking": True}, f"2024{USER}"),
    ({"strftime_now": "2031-01-31", "enable_thinking": True}, f"2031{USER}"),
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tiny.build("qwen3", tmp_path_factory.mktemp("thinker")), tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def thinker(folder):
    return lp.load_model(folder)


def as_ids(text):
    return torch.tensor([tiny.tokenizer().encode(text)])


def prompt_of(result):
    tokens = result.tables["preview"]
    return "".join(tokens["token"][tokens["role"].isin(["bos", "prompt"])])


@pytest.mark.parametrize("options, text", RENDERED)
def test_readouts_feed_and_record_the_options(thinker, folder, options, text, tmp_path):
    with torch.no_grad():
        probs = tiny.plain(folder)(as_ids(text)).logits[0, -1].softmax(-1)
    expected = probs[as_ids("Lima")[0, 0]].item()
    run = {"chat_options": options}
    lens = lp.logit_lens(thinker, [CHAT], **run)
    sweep = lp.sweep_heads(thinker, [CHAT], metric="prob", heads="0.1", **run)
    reply = lp.generate(thinker, [CHAT], max_new_tokens=1, **run)
    np.testing.assert_allclose([lens.rows["prob"].iloc[-1], *sweep.rows["clean"]], expected, 1e-3)
    assert reply.rows["token_ids"][0] == [probs.argmax().item()]
    recorded = {"enable_thinking": False, "strftime_now": "2024-07-26"} | (options or {})
    for result in (lens, sweep, reply, lp.evaluate(thinker, [CHAT], **run)):
        stored = lp.load_result(result.save(tmp_path))
        assert prompt_of(stored) == text
        assert (stored.meta["chat_options"], stored.meta["chat_model"]) == (recorded, True)


def test_a_base_model_with_a_template_gets_plain_questions(thinker):
    ask = partial(lp.generate, thinker, ["Peru?"], ask="question", max_new_tokens=1)
    base, chat = ask(chat_options=False), ask()
    assert (base.meta["chat_model"], chat.meta["chat_model"]) == (False, True)
    assert prompt_of(base) == "Q: Who wrote Emma?\nA: Austen\nQ: Peru?\nA:"
    assert "<s>user\nPeru?</s>" in prompt_of(chat)


def test_the_cache_and_a_worker_follow_the_options(thinker, tmp_path):
    """The prompt is plain text, so the options reach the result only through the reference."""
    pytest.importorskip("distributed")
    edits = {"mean": lp.mean_heads("1.1", reference=[CHAT])}

    def probs(options, **more):
        result = lp.logit_lens(thinker, [("Peru has", "Lima")], edits, chat_options=options, **more)
        return result.rows["prob"]

    expected = [probs(options) for options, _ in RENDERED[:2]]
    assert not np.allclose(*expected, rtol=1e-3)
    with cluster(workers=1) as client:
        for (options, _), values in zip(RENDERED[:2], expected, strict=True):
            np.testing.assert_allclose(probs(options, cache=tmp_path), values, rtol=1e-4)
            np.testing.assert_allclose(probs(options, client=client), values, rtol=1e-4)


def test_the_harness_renders_with_the_options(thinker):
    pytest.importorskip("lm_eval")
    models = [lp.harness_model(thinker, chat_options=options) for options, _ in RENDERED]
    assert [model.apply_chat_template(TURNS) for model in models] == [t for _, t in RENDERED]
    assert len({model.tokenizer_name for model in models}) == len(models)


@pytest.mark.parametrize("options, text", RENDERED)
def test_apply_and_hooks_find_the_spans_of_a_chat(thinker, options, text):
    edit, given = lp.scale_heads("0.1", positions="subject"), {"chat_options": options}
    rows = lp.logit_lens(thinker, [CHAT], {"edit": edit}, **given).rows.query("layer == 2")
    clean, expected = rows["prob"]
    assert abs(clean / expected - 1) > 1e-3
    with lp.apply(thinker, edit, examples=[CHAT], **given):
        applied = thinker(as_ids(text))
    hooks = lp.hooks(thinker, edit, examples=[CHAT], **given)
    for logits in (applied, thinker.run_with_hooks(as_ids(text), fwd_hooks=hooks)):
        prob = logits[0, -1].softmax(-1)[as_ids("Lima")[0, 0]].item()
        assert prob == pytest.approx(expected, rel=1e-4)


def test_apply_knows_a_chat_that_the_template_rendered_by_itself(thinker):
    text = thinker.tokenizer.apply_chat_template(TURNS, tokenize=False, add_generation_prompt=True)
    edit, clean = lp.scale_heads("0.1", positions="subject"), thinker(as_ids(text))
    with lp.apply(thinker, edit, examples=[CHAT]):
        assert not torch.allclose(thinker(as_ids(text)), clean)
    off = lp.apply(thinker, edit, examples=[CHAT], chat_options={"enable_thinking": False})
    with pytest.raises(ValueError, match="not among examples"), off:
        thinker(as_ids(text))


@pytest.mark.parametrize(
    "opening, text, answer",
    [
        ("", CASE["reply"], "Rome"),
        ("", "<think>Rome ? no</think> Madrid.", "Madrid"),
        ("<think>\n", "Madrid ? no</think>Rome", "Rome"),
        ("", "<think>\nMadrid ? I don't know", ""),
        ("<think>\n", "Madrid ? I don't know", ""),
        ("<think>\n\n</think>\n\n", "Madrid", "Madrid"),
    ],
)
def test_generate_judges_what_follows_the_thinking(thinker, monkeypatch, opening, text, answer):
    def decode(runner, items, plans, **settings):
        tokens = as_ids(text).numpy()[None]
        return {"tokens": tokens, "log_probs": np.zeros(tokens.shape)}

    monkeypatch.setattr("lens_probes.readouts.generation.decode", decode)
    task = [(CASE["question"] + opening, CASE["answer"])]
    for judge in ({}, {"correct": lambda example, reply: "Madrid" in reply}):
        result = lp.generate(thinker, task, **judge)
        row = result.rows.loc[0, ["text", "answer", "correct", "abstained"]]
        assert row.tolist() == [text, answer, answer == "Madrid", False]
        assert ["still thinking" in line for line in result.warnings] == ([] if answer else [True])
