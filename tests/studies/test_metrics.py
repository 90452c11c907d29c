"""Each metric means the same in `measure`, the sweeps, the screen and the lens."""

from functools import partial

import numpy as np
import pytest
import torch

import lens_probes as lp
from lens_probes.engine.runner import Runner
from lens_probes.models.network import Network
from lens_probes.studies.heads.effects import Effects
from tests import oracle, tiny
from tests.pairs import pairs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# "Lima is" starts like an answer, and "Rome is" like another choice: neither counts again.
SETS = [
    lp.Example(prompt, ["Lima", "Paris"], ["Lima", "Paris", "Lima is", "Rome", "Rome is", "John"])
    for prompt in ("The capital of Peru is", "Mary went to")
]


def first_token(clean, edited, examples):
    return edited[:, 7] - 0.5 * clean[:, 7] + torch.tensor([len(e.text) for e in examples])


def literal(hf, example, log_probs):
    p = {word: log_probs[oracle.encode(hf, " " + word)[0]].exp() for word in example.choices}
    return {
        "prob_diff": float(p["Lima"] + p["Paris"] - p["Rome"] - p["John"]),
        "entropy": float(torch.distributions.Categorical(logits=log_probs).entropy()),
        "loss": float(-p["Lima"].log()),
        first_token: float(0.5 * log_probs[7] + len(example.text)),
    }


@pytest.mark.parametrize("metric", ["prob_diff", "entropy", "loss", first_token])
def test_measure_and_the_lens_equal_the_literal_formula(model, hf, metric):
    by_layer = [
        [
            literal(hf, example, oracle.decode(hf, resid)[-1])[metric]
            for resid in oracle.residuals(hf, oracle.encode(hf, example.prompt))
        ]
        for example in SETS
    ]
    measured = lp.measure(model, SETS, metric=metric, bos=False).rows["value"]
    np.testing.assert_allclose(measured, np.array(by_layer)[:, -1], atol=1e-5)
    lens = lp.logit_lens(model, SETS, metric=metric, bos=False)
    np.testing.assert_allclose(lens.rows["value"], np.ravel(by_layer), atol=1e-5)
    np.testing.assert_allclose(lens.plot().data[1].y, np.mean(by_layer, 0), atol=1e-5)


@pytest.mark.parametrize(
    "metric", ["kl", "prob_diff", "logit_diff", "entropy", "angle", first_token]
)
def test_measure_agrees_with_a_sweep_and_with_the_last_layer_of_the_lens(model, metric):
    edits, examples = {"e": lp.scale_heads("1.2")}, [*SETS, *pairs()]
    value = lp.measure(model, examples, edits, metric=metric).rows.query("condition == 'e'")[
        "value"
    ]
    swept = lp.sweep_heads(model, examples, metric=metric, heads="1.2").rows
    np.testing.assert_allclose(value, swept["value"], atol=1e-5)
    assert (swept["value"] != swept["clean"]).all()
    if metric != "angle":
        lens = lp.logit_lens(model, examples, edits, metric=metric).rows
        np.testing.assert_allclose(
            value, lens.query("condition == 'e' and layer == 2")["value"], atol=1e-4
        )


def test_prob_diff_of_whole_answers_sums_their_probabilities(model, hf):
    example = lp.Example("Mary went to", ["Lima is", "Rome"], ["Lima is", "Rome", "Lima to", "zq"])
    expected = np.exp(oracle.choice_scores(hf, example)) @ [1, 1, -1, -1]
    rows = lp.measure(model, [example], metric="prob_diff", scoring="whole_answer", bos=False).rows
    assert rows["value"][0] == pytest.approx(expected, rel=1e-3)


def test_the_lens_runs_without_answers(model, hf):
    prompt = "The capital of Peru is"
    result = lp.logit_lens(model, [prompt], {"e": lp.scale_heads("1.*")}, bos=False)
    layers = oracle.decode(hf, oracle.residuals(hf, oracle.encode(hf, prompt)))[:, -1]
    clean, edited = (rows for _, rows in result.rows.groupby("condition"))
    np.testing.assert_allclose(clean["entropy"], -(layers.exp() * layers).sum(-1), atol=1e-5)
    np.testing.assert_allclose(
        clean["kl_to_output"], (layers[-1].exp() * (layers[-1] - layers)).sum(-1), atol=1e-5
    )
    assert (edited["kl"] > 1e-6).tolist() == [False, True, True]
    assert "Entropy" in result.plot().layout.yaxis.title.text and result._repr_html_()


@pytest.mark.parametrize("metric", ["prob_diff", "entropy", first_token])
@pytest.mark.parametrize("ablated", [[], [lp.Head(0, 1)]])
def test_the_screen_gives_the_slope_of_the_metric(model, metric, ablated):
    effects = Effects(
        Runner(model), [lp.Task("t", SETS)], metric, partial(lp.scale_heads, factor=0.98)
    )
    heads = effects.runner.net.heads
    start = np.tile(effects.measure([ablated])["value"], len(heads))
    exact = effects.measure([[*ablated, head] for head in heads])["value"] - start
    estimated = effects.estimate(ablated)["value"] - start
    assert np.linalg.norm(estimated - exact) < 0.1 * np.linalg.norm(exact)


def test_the_screen_refuses_a_function_without_a_slope(model):
    def own_kl(clean, edited, examples):
        return (clean.exp() * (clean - edited)).sum(-1)

    for metric, message in [
        (own_kl, "own_kl has no slope"),
        (lambda clean, edited, examples: edited.argmax(-1), "PyTorch can differentiate"),
        (lambda clean, edited, examples: edited.numpy()[:, 0], "PyTorch can differentiate"),
    ]:
        with pytest.raises(ValueError, match=message):
            lp.sweep_heads(model, SETS, metric=metric, screen=2)


@pytest.mark.parametrize("architecture", ["gpt2", "gptj", "gemma2"])
def test_a_logit_difference_unembeds_only_its_own_tokens(
    load, folder_of, backend, architecture, monkeypatch
):
    tiny.require_support(architecture, backend)
    model, hf = load(architecture, backend), tiny.plain(folder_of(architecture))
    task = lp.load_task(pairs(), space=True)  # Or else a few examples would try the other joining.
    sweep = partial(lp.sweep_heads, model, task, bos=False)
    expected = [np.subtract(*oracle.choice_scores(hf, example)) for example in task]
    np.testing.assert_allclose(sweep(metric="logit_diff").rows["clean"][:4], expected, atol=1e-4)
    calls, unembed = [], Network.unembed
    monkeypatch.setattr(Network, "unembed", lambda *args: calls.append(1) or unembed(*args))
    sweep(metric="logit_diff")
    assert not calls
    sweep(metric="prob")
    assert calls
