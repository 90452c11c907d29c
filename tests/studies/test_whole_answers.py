"""Sweeps and searches that score all of an answer's tokens, against Hugging Face alone."""

from functools import partial

import numpy as np
import pytest
import torch

import lens_probes as lp
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# The first pair differs only in its last token, and the second in its length.
SAME_START = lp.Example("Mary went to", ["the shop"], ["the shop", "the drink"])
UNEQUAL = lp.Example("The capital of Peru is", ["Lima Rome Paris"], ["Lima Rome Paris", "Madrid"])
WHOLE = {"scoring": "whole_answer"}


def log_prob(hf, example, answer, head=None):
    """With a head of layer 1 zeroed, if one is given."""
    encode = tiny.tokenizer().encode
    prompt, targets = encode(example.prompt), encode(" " + answer)

    def zero(module, args):
        z = args[0].unflatten(-1, (tiny.HEADS, -1)).clone()
        if head is not None:
            z[:, :, head] = 0
        return z.flatten(-2)

    with torch.no_grad(), hf.model.layers[1].self_attn.o_proj.register_forward_pre_hook(zero):
        logits = hf(torch.tensor([prompt + targets])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(targets)), targets].sum().item()


@pytest.mark.parametrize("metric", ["prob", "loss", "logit_diff"])
def test_a_sweep_scores_every_token(model, hf, metric):
    examples = [SAME_START, UNEQUAL]
    result = lp.sweep_heads(model, examples, metric=metric, heads="1.2", bos=False, **WHOLE)
    for column, head in (("clean", None), ("value", 2)):
        gold, rival = np.array([[log_prob(hf, e, c, head) for c in e.choices] for e in examples]).T
        expected = {"prob": np.exp(gold), "loss": -gold, "logit_diff": gold - rival}[metric]
        np.testing.assert_allclose(result.rows[column], expected, rtol=1e-3)
    assert result.meta["scoring"] == "whole_answer"


@pytest.mark.parametrize("examples", [[SAME_START], [SAME_START, UNEQUAL]])
@pytest.mark.parametrize("metric", ["prob", "loss", "logit_diff"])
def test_the_screen_is_exact_for_a_slight_ablation(model, metric, examples):
    slight = partial(lp.scale_heads, factor=0.99)
    sweep = partial(lp.sweep_heads, model, examples, ablate=slight, metric=metric, **WHOLE)
    exact, screened = sweep().rows, sweep(screen=1).rows
    assert screened["estimated"].mean() > 0.9
    np.testing.assert_allclose(screened["clean"], exact["clean"], rtol=1e-3)
    ours, theirs = (rows["value"] - rows["clean"] for rows in (screened, exact))
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)


def test_a_search_starts_with_the_sweeps_worst_head(model):
    options = {"metric": "logit_diff", **WHOLE}
    worst = lp.sweep_heads(model, [SAME_START], **options).summary().nsmallest(1, "delta").iloc[0]
    search = lp.search_heads(model, [SAME_START], k=1, **options)
    assert search.heads == [(worst["layer"], worst["head"])]
    with pytest.raises(ValueError, match="scoring='whole_answer'"):
        lp.search_heads(model, [SAME_START], k=1, metric="logit_diff")


@pytest.mark.parametrize("metric", ["kl", "angle", lambda clean, edited, examples: edited[:, 0]])
def test_a_metric_without_answers_is_refused(model, examples, metric):
    with pytest.raises(ValueError, match="scores no answer"):
        lp.sweep_heads(model, examples, metric=metric, **WHOLE)
