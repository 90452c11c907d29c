import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lens_probes as lp
from lens_probes.data.tokens import Encoder
from lens_probes.readouts.answers import abstains, answer_span, matches
from tests import oracle, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The intact model")
ENCODER = Encoder(tiny.tokenizer(), bos=True)


def test_an_answer_gets_the_space_that_it_needs(model):
    examples = [
        lp.Example(prompt, [answer])
        for prompt in ("The capital is", "The capital is ")
        for answer in ("Paris", " Paris")
    ]
    used = lp.logit_lens(model, examples).tables["tokens_used"]
    assert used["answer_ids"].tolist() == [ENCODER.encode(" Paris")] * 4
    for prompt, joined in (
        ("A:\n", "A:\nParis"),
        ('He said "', 'He said "Paris'),
        ("首都は", "首都はParis"),
    ):
        (item,) = ENCODER.answers(lp.Example(prompt), ["Paris"], "")
        assert ENCODER.decode(item.prompt[1:] + item.targets) == joined


def test_an_answer_after_a_prefilled_reply_gets_its_space():
    turns = [
        {"role": "user", "content": "Peru?"},
        {"role": "assistant", "content": "The capital is"},
    ]
    assert ENCODER.answers(lp.Example(turns), ["Lima"], "")[0].targets == tuple(
        ENCODER.encode(" Lima")
    )


def test_a_lone_space_is_never_the_scored_token():
    pieces = ["<s>", "▁", "▁in", "▁Paris", "1", "9"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>"), bos=True)
    word, number = map(
        encoder.first_token, encoder.answers(lp.Example("in"), ["Paris", "1999"], "")
    )
    assert (word.ids, word.targets, number.ids, number.targets) == ((0, 2), (3,), (0, 2, 1), (4,))


def test_a_chat_gets_exactly_the_templates_ids(model):
    messages = [{"role": "user", "content": "Name a fruit."}]
    text = tiny.tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    used = lp.logit_lens(
        model, [lp.Example(prompt, ["yes"]) for prompt in (messages, text, "Name")], bos=True
    ).tables["tokens_used"]
    assert used["prompt_ids"].tolist() == [ENCODER.encode(text)] * 2 + [
        [0, *ENCODER.encode("Name")]
    ]


def test_bos_follows_what_the_user_will_compare_against(model, examples):
    assert [readout(model, examples).meta["bos"] for readout in (lp.logit_lens, lp.evaluate)] == [
        True,
        False,
    ]


words = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)


@settings(max_examples=150)
@given(words, words.map(str.strip).filter(bool), words, st.booleans())
def test_a_span_covers_exactly_its_characters_in_any_script(before, span, after, chat):
    example = lp.Example(before + span + after, spans={"s": (len(before), len(before + span))})
    item = ENCODER.prompt(example.wrap("user {prompt}!", chat=chat))
    first, last = item.spans["s"][0], item.spans["s"][-1]
    assert span in ENCODER.decode(item.ids[first : last + 1])
    assert len(ENCODER.decode(item.ids[:first])) <= len("<s>" + "user\n" * chat + "user " + before)
    assert len(ENCODER.decode(item.ids[:last])) <= len(
        "<s>" + "user\n" * chat + "user " + before + span
    )


def test_whole_answers_aliases_and_the_rival(model, hf):
    example = lp.Example("The capital is", ["Ouagadougou"], ["Ouagadougou", "Rome", "Lima is"])
    scores = oracle.choice_scores(hf, example)
    edit = {"e": lp.scale_heads(["0.0", "0.1"], 9)}
    clean, edited = (
        lp.logit_lens(model, [example], edit, scoring="whole_answer", bos=False)
        .rows.query("layer == 2")
        .itertuples()
    )
    assert np.log(clean.prob) == pytest.approx(scores[0], abs=1e-3)
    assert clean.logit_diff == pytest.approx(scores[0] - max(scores[1:]), abs=1e-3)
    after = lp.evaluate(model, [example], edit).rows["loglikelihoods"][1]
    assert edited.logit_diff == pytest.approx(after[0] - after[1 + np.argmax(scores[1:])], abs=1e-3)
    assert edited.delta_p == pytest.approx(100 * (edited.prob - clean.prob))
    ranks = [
        lp.logit_lens(model, [lp.Example("is", [city])]).rows["rank"][2]
        for city in ("Rome", "Lima")
    ]
    worse_first = [
        city for _, city in sorted(zip(ranks, ("Rome", "Lima"), strict=True), reverse=True)
    ]
    row = lp.logit_lens(model, [lp.Example("is", worse_first)], top_k=min(ranks)).rows.iloc[2]
    assert row["rank"] == max(ranks) > min(ranks) and row["in_top_k"]


def test_choices_that_share_a_first_token_are_announced(model):
    with pytest.warns(UserWarning, match="whole_answer"):
        rows = lp.logit_lens(model, [lp.Example("is", ["Lima is"], ["Lima is", "Lima of"])]).rows
    assert rows["logit_diff"].isna().all()


def test_top_tokens_are_hugging_faces(model, hf):
    rows = lp.top_tokens(model, ["The capital of Peru"], bos=False).rows
    expected = (
        oracle.decode(hf, oracle.residuals(hf, oracle.encode(hf, "The capital of Peru")))
        .exp()
        .amax(-1)
    )
    np.testing.assert_allclose(rows["prob"], expected.T.flatten(), rtol=1e-3)


def test_perplexity_is_the_token_weighted_loss_of_joined_windows(model, hf):
    texts = [tiny.TEXT, "Rome", tiny.TEXT * 5]
    ids = torch.tensor(oracle.encode(hf, "\n\n".join(texts)))
    windows = ids[: len(ids) // 32 * 32].view(-1, 32)
    result = lp.perplexity(model, texts, window=32)
    assert result.summary()["value"][0] == pytest.approx(
        hf(windows, labels=windows).loss.exp().item(), rel=1e-4
    )
    assert result.meta["tokens_scored"] == len(windows) * 31


def test_acc_norm_divides_by_characters(model):
    example = lp.Example("is", ["capital capital"], ["zq", "capital capital"])
    row = lp.evaluate(model, [example, lp.Example("is", ["Rome"], ["Rome", "zqzqzq"])]).rows.iloc[0]
    assert row["correct"] == (row["loglikelihoods"][1] > row["loglikelihoods"][0])
    assert row["correct_norm"] == (row["loglikelihoods"][1] / 15 > row["loglikelihoods"][0] / 2)


def test_sampling_is_seeded_and_follows_the_distribution(model, hf):
    def draw(seed):
        return (
            lp.generate(model, ["is"] * 600, max_new_tokens=1, temperature=0.5, seed=seed)
            .rows["token_ids"]
            .tolist()
        )

    state = torch.get_rng_state()
    assert draw(0) == draw(0) != draw(1)
    assert torch.equal(state, torch.get_rng_state())
    top = (2 * oracle.log_probs(hf, oracle.encode(hf, "is"))[-1]).softmax(-1).max(0)
    assert draw(0).count([int(top.indices)]) / 600 == pytest.approx(float(top.values), abs=0.06)


def test_generation_ends_at_a_stop_string(model, examples):
    whole = lp.generate(model, examples, max_new_tokens=12).rows
    mark = next(c for c in whole["text"][0][2:] if c.isalpha() and c.isascii())
    rows = lp.generate(model, examples, max_new_tokens=12, stop=mark).rows
    assert rows["text"].tolist() == [text.split(mark)[0] for text in whole["text"]]
    assert len(rows["token_ids"][0]) < 12


@pytest.mark.parametrize(
    ("answer", "text", "expected"),
    [
        ("pol", "a politician", False),
        ("São Paulo", "It is sao paulo.", True),
        ("U.S.", "the US", True),
        ("The Beatles", "Beatles", True),
        ("3.10", "3.1", False),
        ("1,000", "1000 men", True),
        ("A", "a", True),
        ("C++", "C#", False),
        ("Vitamin A", "Vitamin C", False),
        ("5", "-5", False),
        ("1", "1/2", False),
        ("1945", "1939-1945", True),
        ("A", "It is A.", True),
        ("कि", "का", False),
    ],
)
def test_matching_is_by_normalised_whole_words(answer, text, expected):
    assert matches(lp.Example("?", [answer]), text) == expected


def test_abstentions_and_answer_spans():
    assert all(map(abstains, ["I don’t know.", "Sorry, I do not know", "I'm not sure", "Unknown"]))
    assert not any(map(abstains, ["The Unknown Soldier", "Paris", "I know: Lima"]))
    tokens = ENCODER.encode("\n Paris Lima .\nQ:")
    span = answer_span(ENCODER, tokens)
    assert ENCODER.decode(tokens[span.start : span.stop]) == " Paris Lima"
    assert not answer_span(ENCODER, ENCODER.encode(" .\n"))


def test_a_trained_lens_beats_the_logit_lens_and_saves(model, load, examples, tmp_path):
    lens = lp.train_tuned_lens(model, [tiny.TEXT * 12], steps=40, length=16, tokens_per_step=64)
    assert (lens.held_out["tuned_lens"] < lens.held_out["logit_lens"]).all()
    assert all(p.grad is None for p in model.parameters())
    loaded = lp.load_tuned_lens(model, lens.save(tmp_path))
    assert torch.equal(loaded.weight, lens.weight)
    with pytest.raises(ValueError, match="another model"):
        lp.logit_lens(load("llama", seed=1), examples, lens=loaded)


def test_a_checkpoint_in_the_tuned_lens_projects_format(model, hf, tmp_path):
    generator = torch.Generator().manual_seed(0)
    state = {
        f"{i}.{name}": torch.randn(shape, generator=generator) / 5
        for i in range(3)
        for name, shape in (("weight", (32, 32)), ("bias", (32,)))
    }
    torch.save(state, tmp_path / "params.pt")
    (tmp_path / "config.json").write_text(
        json.dumps(
            {"base_model_name_or_path": hf.name_or_path, "d_model": 32, "num_hidden_layers": 3}
        )
    )
    rows = lp.logit_lens(
        model,
        [lp.Example("The capital", ["is"])],
        lens=lp.load_tuned_lens(model, tmp_path),
        bos=False,
    ).rows
    resid = oracle.residuals(hf, oracle.encode(hf, "The capital"))[:, -1]
    resid[:2] += torch.stack(
        [state[f"{i + 1}.weight"] @ resid[i] + state[f"{i + 1}.bias"] for i in range(2)]
    )
    np.testing.assert_allclose(
        np.log(rows["prob"]), oracle.decode(hf, resid)[:, oracle.encode(hf, " is")[0]], atol=1e-4
    )
    torch.save({"1.weight": np.random.default_rng(0)}, tmp_path / "params.pt")
    with pytest.raises(ValueError, match="plain tensors"):
        lp.load_tuned_lens(model, tmp_path)
