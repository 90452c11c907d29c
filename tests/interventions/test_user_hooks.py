"""What a user's own hook is given, and patching from the user's own cache."""

import numpy as np
import pytest
import torch

import lens_probes as lp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAME = "blocks.1.hook_resid_post"
# Of one length, and not in the order of their tokens.
NAMES = ["Peru", "France", "Spain", "Italy"]
ALIGNED = [lp.Example(f"The capital of {name} is", ["Lima"], ["Lima", "Rome"]) for name in NAMES]


def by_condition(result, column):
    groups = result.rows.groupby("condition", sort=False)
    return [np.array(rows[column].tolist()) for _, rows in groups]


def own_cache(model, examples):
    return model.run_with_cache([example.prompt for example in examples])[1]


@pytest.mark.parametrize("name", [NAME, "blocks.1.attn.hook_z", "blocks.1.hook_resid_mid"])
def test_patching_a_prompts_own_activations_back_in_changes_nothing(model, name):
    cache = own_cache(model, ALIGNED)
    edits = {
        "same": (name, lambda x, hook: cache[name].clone()),
        "reversed": (name, lambda x, hook: cache[name].flip(0)),
    }
    for result, column in [
        (lp.logit_lens(model, ALIGNED, edits), "prob"),
        (lp.evaluate(model, ALIGNED, edits, bos=True), "loglikelihoods"),
    ]:
        clean, same, reversed_ = by_condition(result, column)
        np.testing.assert_allclose(same, clean, rtol=1e-4)
        assert not np.allclose(reversed_, clean, rtol=1e-3)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("split_by", ["budget", "length", "long choices"])
def test_a_cache_that_does_not_fit_the_batch_is_an_error_with_the_remedy(model, split_by, in_place):
    examples, options = list(ALIGNED), {"bos": True}
    if split_by == "budget":
        options["batch_tokens"] = 12
    elif split_by == "length":
        examples[1] = lp.Example("Mary went", ["John"])
    else:
        examples[1] = lp.Example(examples[1].prompt, ["Lima"], ["Lima", "zq zq"])
    cache = own_cache(model, examples)

    def patch(x, hook):
        return x.copy_(cache[NAME]) if in_place else cache[NAME].clone()

    with pytest.raises(ValueError, match=r'hook\.ctx\["examples"\]'):
        lp.evaluate(model, examples, {"patched": (NAME, patch)}, **options)


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("budget", [9, 1000])
def test_the_context_says_which_example_each_row_is(model, examples, budget, attached):
    tasks = {"a": [*examples, examples[0]], "b": examples[::-1]}
    prompts = {
        name: [model.to_tokens(e.prompt)[0].tolist() for e in t] for name, t in tasks.items()
    }
    fed, seen = [], []

    def check(x, hook):
        indices = hook.ctx["examples"].tolist()
        assert indices == sorted(set(indices)), "in order, and one row for each"
        for row, index, n_prompt in zip(fed[-1], indices, hook.ctx["n_prompt"], strict=True):
            assert row[:n_prompt] == prompts[hook.ctx["task"]][index]
            seen.append((hook.ctx["task"], index))

    edits = None if attached else {"e": (NAME, check)}
    with (
        model.embed.register_forward_pre_hook(lambda _, args: fed.append(args[0].tolist())),
        model.hooks([(NAME, check)] if attached else []),
    ):
        for readout in (lp.logit_lens, lp.evaluate, lp.generate):
            seen.clear()
            more = {"max_new_tokens": 2} if readout is lp.generate else {}
            readout(model, tasks, edits, bos=True, batch_tokens=budget, **more)
            assert set(seen) == {(name, i) for name in tasks for i in range(len(tasks[name]))}
    assert "examples" not in model.hook_dict[NAME].ctx


def test_the_context_keeps_the_users_numbering_in_screens_and_splits(model):
    examples = lp.load_task("capitals", limit=8)
    own_z = [model.run_with_cache(e.prompt)[1]["blocks.0.attn.hook_z"][0] for e in examples]
    seen = set()

    def check(z, hook):
        for row, index in zip(z, hook.ctx["examples"].tolist(), strict=True):
            torch.testing.assert_close(row, own_z[index], atol=1e-4, rtol=1e-4)
            seen.add(index)

    def ablate(heads):
        return [
            ("blocks.0.attn.hook_z", check),
            lp.scale_heads([h for h in heads if h[0]] or "1.0"),
        ]

    lp.sweep_heads(model, examples, ablate=ablate, screen=2)
    lp.search_heads(model, examples, k=1, ablate=ablate, held_out=0.5, random_draws=0)
    assert seen == set(range(8))


def test_the_recipe_for_the_last_token_gives_one_text_in_both_ways_to_generate(model):
    def flip(z, hook):
        for row, n_prompt in enumerate(hook.ctx.get("n_prompt", [z.shape[1]] * len(z))):
            z[row, n_prompt - 1 :] *= -1
        return z

    hooks, prompt = [("blocks.0.attn.hook_z", flip)], ALIGNED[0].prompt
    clean, ours = lp.generate(model, [prompt], {"e": hooks}, max_new_tokens=8, bos=True).rows[
        "token_ids"
    ]
    ids = model.to_tokens(prompt, prepend_bos=True)
    with model.hooks(hooks):
        theirs = model.generate(
            ids, max_new_tokens=8, do_sample=False, verbose=False, stop_at_eos=False
        )
    assert theirs[0, ids.shape[1] :].tolist() == ours != clean


def test_a_pytorch_hook_on_the_models_output_takes_effect(model, examples):
    (clean,) = by_condition(lp.evaluate(model, examples[:4]), "loglikelihoods")
    with model.register_forward_hook(lambda module, args, logits: 0 * logits):
        (flat,) = by_condition(lp.evaluate(model, examples[:4]), "loglikelihoods")
    np.testing.assert_allclose(flat, -np.log(model.cfg.d_vocab), rtol=1e-5)
    assert not np.allclose(flat, clean, rtol=1e-2)


def test_gradients_work_in_inference_mode(model, examples):
    def run():
        pruned = lp.prune(model, "magnitude")
        with lp.apply(model, pruned):
            model(examples[0].prompt)
        return lp.inspect_pruning(model, examples, pruned, screen=3).tables["heads"][
            "effect_pruned"
        ]

    with torch.inference_mode():
        inside = run()
    np.testing.assert_allclose(inside, run(), rtol=1e-5)
