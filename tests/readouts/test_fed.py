"""A result keeps the first example of each task as it was fed, and its report shows that."""

from pathlib import Path

import pytest

import lens_probes as lp
from lens_probes.data.tokens import Encoder

STORED = Path(__file__).parents[1] / "stored" / "format-1"
CHOICE = lp.Example("Peru has", ["Lima Rome"], ["Paris", "Lima Rome"])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def report(result, tmp_path):
    return lp.write_report({"a": result}, tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize(
    "readout, options, scored",
    [
        (lp.logit_lens, {}, " Lima"),
        (lp.logit_lens, {"scoring": "whole_answer"}, " Lima Rome"),
        (lp.evaluate, {}, " Lima Rome"),
        (lp.sweep_heads, {"heads": "0.1"}, ""),
        (lp.sweep_heads, {"heads": "0.1", "metric": "logit_diff"}, " Lima"),
        (lp.generate, {"max_new_tokens": 1, "ask": "question"}, ""),
    ],
)
def test_the_preview_is_what_the_model_got(model, readout, options, scored):
    fed = []
    with model.embed.register_forward_pre_hook(lambda _, args: fed.extend(args[0].tolist())):
        tokens = readout(model, [CHOICE], fast=False, **options).tables["preview"]
    assert "".join(tokens["token"][tokens["role"] == "scored"]) == scored
    ids = tokens["token_id"].tolist()
    assert (ids[:-1] if scored else ids) in fed  # The last token that is scored is not fed.
    assert ("Emma" in "".join(tokens["token"])) == (readout is lp.generate)


def test_a_report_shows_each_task_and_model_as_text(model, tmp_path):
    tasks = {"<i>one": [("<script>$x$", "Lima"), ("Second", "Rome")], "two": [CHOICE]}
    result = lp.evaluate(model, tasks)
    assert set(result.tables["preview"]["example"]) == {0}
    old = lp.load_result(STORED / "evaluate")
    assert "What the model was fed" not in report(old, tmp_path)
    page = report(lp.combine({"old": old, "a": result, "b": result}), tmp_path)
    titles = [f"Example 0 of {task} on {name}" for task in ("&lt;i&gt;one", "two") for name in "ab"]
    assert all(title in page for title in titles) and page.count("Example 0 of") == 4
    assert "<i>one" not in page and "Table: preview" not in page


def test_a_preview_that_cannot_be_made_costs_no_result(model, monkeypatch):
    expected = lp.evaluate(model, [CHOICE])
    monkeypatch.setattr(Encoder, "token_text", lambda self, token: 1 / 0)
    result = lp.evaluate(model, [CHOICE])
    assert result.rows.equals(expected.rows)
    assert set(expected.tables) - set(result.tables) == {"preview"}
