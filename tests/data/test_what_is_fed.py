"""The answer's space, chat options, and the displays that show them."""

import datetime
import json
from pathlib import Path

import pandas as pd
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lens_probes as lp
from lens_probes.data.tokens import Encoder
from lens_probes.readouts.answers import asked
from tests import tiny

THINKING = json.loads((Path(__file__).parents[1] / "cases" / "thinking.json").read_text())
QUESTION = lp.Example([{"role": "user", "content": "Peru?"}])
MARKUP = "<script>alert(1)</script>"


def encoder_with(template=tiny.CHAT, **options):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return Encoder(tokenizer, bos=False, **options)


def fed(encoder, example):
    if not example.answers:
        return encoder.decode(encoder.prompt(example).ids)
    (item,) = encoder.answers(example, example.answers, "")
    return encoder.decode(item.prompt + item.targets)


@pytest.mark.parametrize(
    "prompt, answer, meta, joined",
    [
        ("until 18", "24", {}, "until 18 24"),
        ("until 18", "24", {"space": False}, "until 1824"),
        ("until 18", "24", {"space": "outer"}, "until 18 24"),
        ("until ", "24", {"space": False}, "until 24"),
        ("until", " 24", {"space": False}, "until 24"),
        ("is Pa", "ris", {"space": False}, "is Paris"),
        ("is Par", "is Paris", {"space": False, "verbatim": True}, "is Paris Paris"),
        ("A:\n", "Lima", {}, "A:\nLima"),
        ("A:\n", "Lima", {"space": True}, "A:\n Lima"),
    ],
)
def test_the_space_before_the_answer(prompt, answer, meta, joined):
    assert fed(encoder_with(), lp.Example(prompt, [answer], meta=meta)) == joined


def test_sentencepiece_adds_no_space_to_an_answer_that_merges_with_the_prompt():
    pieces = ["<s>", "▁", "▁18", "▁1824", "▁24", "24", "\n", "▁a"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>"), bos=False)
    for space, piece, text in ((False, "24", "24"), (None, "▁24", " 24")):
        (item,) = encoder.answers(lp.load_task([("18", "24")], space=space)[0], ["24"], "")
        assert item.targets == (pieces.index(piece),)
        assert encoder.token_text(item.targets[0]) == text


def test_thinking_is_off_unless_it_is_asked_for():
    template = THINKING["chat_template"]
    assert fed(encoder_with(template), QUESTION).endswith("assistant\n<think>\n\n</think>\n\n")
    thinking = encoder_with(template, chat_options={"enable_thinking": True})
    assert fed(thinking, QUESTION).endswith("assistant\n")


def test_the_date_is_fixed_and_recorded():
    # As in Llama 3.2, and with a leading line break that must survive.
    template = (
        "\n{% if strftime_now is defined %}{% set day = strftime_now('%d %b %Y') %}{% endif %}"
    )
    template += "{{ day + '.' }}" + tiny.CHAT
    assert fed(encoder_with(template), QUESTION) == "\n26 Jul 2024." + fed(encoder_with(), QUESTION)
    chosen = encoder_with(template, chat_options={"strftime_now": datetime.date(2025, 1, 31)})
    recorded = json.loads(json.dumps(chosen.chat_options))
    assert recorded == {"enable_thinking": False, "strftime_now": "2025-01-31"}
    assert fed(encoder_with(template, chat_options=recorded), QUESTION).startswith("\n31 Jan 2025")


def test_a_model_with_a_template_can_be_declared_a_base_model():
    question = lp.Example("Peru?")
    assert isinstance(asked(question, "question", encoder_with()).prompt, list)
    for base in (encoder_with(chat_options=False), encoder_with(None)):
        assert not base.is_chat_model
        assert asked(question, "question", base).prompt.endswith("Q: Peru?\nA:")


def test_chat_options_that_cannot_work_are_named():
    with pytest.warns(UserWarning, match="'enable_thinkng', which has no effect"):
        encoder_with(THINKING["chat_template"], chat_options={"enable_thinkng": True})
    for options in (True, {"tokenize": True}, {"strftime_now": "today"}, {"role": object()}):
        with pytest.raises((TypeError, ValueError), match=r"chat_options|strftime_now"):
            encoder_with(chat_options=options)


@pytest.mark.parametrize("chat", [False, True])
def test_a_preview_holds_the_tokens_that_the_lens_uses(chat, model, examples):
    task = lp.load_task([*examples[:2], lp.Example("In the year", ["1969"])], chat=chat)
    used = lp.logit_lens(model, task).tables["tokens_used"]
    tokens = task.preview(model).tokens
    for index, rows in tokens.groupby("example"):
        scored = rows.loc[rows["role"] == "scored", "token_id"].tolist()
        assert scored == list(used["answer_ids"][index])[-1:]
        assert "".join(rows["token"]).endswith(task[index].answers[0])
        assert rows["position"].tolist() == list(range(len(rows)))
    assert "".join(tokens.loc[tokens["spans"] == "subject", "token"]) == " France Peru"


def test_a_preview_as_text(model):
    task = lp.load_task([lp.Example("The capital is", ["Paris Lima"], spans={"what": "capital"})])
    assert str(task.preview(model, bos=True)).splitlines()[1:] == [
        "Example 0 of examples",
        "  prompt: <s>|The|·capital|·is",
        "  span what: ·capital (at 2)",
        "  answer: ·Paris|·Lima",
        "  scored: ·Paris (at 4)",
    ]
    assert "bos" not in set(task.preview(model, bos=False).tokens["role"])


def test_a_task_shows_its_rows_and_the_roles_of_its_columns():
    rows = pd.DataFrame({"id": range(9), "topic": "Art", "Question": "why ", "answer": "so"})
    task = lp.load_task(rows, template="{topic}: {prompt}")
    assert str(task).splitlines()[:9] == [
        "Task('examples', 9 examples)",
        "Columns",
        "  prompt: 'Question'",
        "  answers: 'answer'",
        "  in the template: 'topic'",
        "  unused: 'id'",
        "Example 0",
        "  prompt: 'Art: why '",
        "  answers: 'so'",
    ]
    assert str(task).count("Example ") == task._repr_html_().count("Art: why") == 5


def test_a_users_text_stays_text_in_a_notebook(model):
    example = lp.Example(MARKUP, [MARKUP], spans={MARKUP: "alert"})
    task = lp.Task(MARKUP, [example], roles={MARKUP: "prompt"}, warnings=[MARKUP])
    for html in (task._repr_html_(), task.preview(model, bos=True)._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "<script" not in html and "<s>" not in html


@pytest.mark.slow
def test_gpt2_has_the_greater_than_years_only_without_the_space():
    model = lp.load_model("openai-community/gpt2")
    prompts = [
        f"The war lasted from the year {century}{year} to the year {century}"
        for century in (14, 15, 16, 17)
        for year in (23, 41, 57, 72)
    ]
    pairs = [(p, model.tokenizer.decode([model(p)[0, -1].argmax().item()])) for p in prompts]
    for space, expected in ((False, 16), (None, 0)):
        result = lp.logit_lens(model, lp.load_task(pairs, space=space))
        rows = result.rows
        assert any("Pass space=False" in line for line in result.warnings) == (space is None)
        assert (rows.loc[rows["layer"] == rows["layer"].max(), "rank"] == 1).sum() == expected
