"""A model is recognised by its contents: by the cache, and by probes and tuned lenses."""

import dataclasses
import shutil
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lens_probes as lp
from tests import tiny
from tests.conftest import BACKENDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CHANGES = {
    "sign": lambda values, place: values.neg_(),
    "power of two": lambda values, place: values.mul_(0.5),
    "permutation": lambda values, place: values.copy_(values.flatten().roll(1).view_as(values)),
    "one element": lambda values, place: values[np.unravel_index(place, values.shape)].add_(1),
}


def probs(model, examples, *interventions, **options):
    return lp.logit_lens(model, examples, *interventions, **options).rows["prob"].to_numpy()


def output_projection(model, layer):
    """As a view of `[head, d_head, d_model]`."""
    attention = model.blocks[layer].attn
    if "W_O" in attention._parameters:
        return attention.W_O.data
    return attention.o.original_component.weight.data.T.unflatten(0, (model.cfg.n_heads, -1))


@pytest.fixture(scope="module", params=BACKENDS)
def changeable(request, folder_of):
    return lp.load_model(folder_of("gpt2"), backend=request.param)


@settings(max_examples=40)
@given(st.sampled_from(list(CHANGES)), st.integers(0, 999), st.integers(0, 31))
def test_after_any_change_in_place_a_cached_call_equals_an_uncached_one(
    changeable, examples, tmp_path, change, which, place
):
    parameters = list(changeable.parameters())
    values = parameters[which % len(parameters)].data
    original = values.clone()
    probs(changeable, examples, cache=tmp_path)
    n_pieces = len(list(tmp_path.iterdir()))
    try:
        CHANGES[change](values, place)
        np.testing.assert_allclose(
            probs(changeable, examples, cache=tmp_path), probs(changeable, examples), rtol=1e-6
        )
    finally:
        values.copy_(original)
    n_after = len(list(tmp_path.iterdir()))
    probs(changeable, examples, cache=tmp_path)
    assert len(list(tmp_path.iterdir())) == n_after >= n_pieces, "the restored model is known"


@pytest.mark.parametrize("change", ["negate a head", "halve at width 512"])
def test_changes_that_cancel_in_a_sum_of_bits_are_noticed(examples, tmp_path, change):
    model = lp.load_model(tiny.build("llama", tmp_path / "model", hidden_size=512))
    before = probs(model, examples, cache=tmp_path / "cache")
    if change == "negate a head":
        output_projection(model, 1)[2].neg_()
    else:
        output_projection(model, 1).mul_(0.5)
    after = probs(model, examples, cache=tmp_path / "cache")
    np.testing.assert_allclose(after, probs(model, examples), rtol=1e-6)
    assert not np.allclose(np.log(after), np.log(before), atol=1e-3)


def test_a_changed_buffer_or_module_is_noticed(folder_of, examples, tmp_path):
    model = lp.load_model(folder_of("llama"))
    rotary = model.rotary_emb.original_component
    seen = [probs(model, examples, cache=tmp_path)]
    for change in (
        lambda: rotary.inv_freq.mul_(0.25),
        lambda: setattr(model.blocks[0].mlp.original_component, "act_fn", torch.nn.ReLU()),
    ):
        change()
        seen.append(probs(model, examples, cache=tmp_path))
        np.testing.assert_allclose(seen[-1], probs(model, examples), rtol=1e-6)
        assert not np.allclose(seen[-1], seen[-2], rtol=1e-3)


def test_a_callable_dataclass_is_not_cached(model, examples, tmp_path):
    outside = {"token": 5, "factor": 0.0}

    @dataclasses.dataclass(frozen=True)
    class Metric:
        def __call__(self, clean, edited, examples):
            return edited[:, outside["token"]]

    @dataclasses.dataclass(frozen=True)
    class Hook:
        def __call__(self, z, hook):
            return z * outside["factor"]

    def run(**options):
        edits = {"e": ("blocks.0.attn.hook_z", Hook())}
        sweep = lp.sweep_heads(model, examples, metric=Metric(), heads=["0.0"], **options)
        return np.append(sweep.rows["value"], probs(model, examples, edits, **options))

    run(cache=tmp_path)
    outside.update(token=6, factor=2.0)
    np.testing.assert_allclose(run(cache=tmp_path), run(), rtol=1e-6)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("when", ["before_softmax", "after_softmax"])
def test_a_readout_inside_apply_never_gets_the_clean_runs_numbers(load, examples, tmp_path, when):
    model, edit = load("opt"), lp.knockout([1, 2], when=when)

    def scores(*interventions, **options):
        rows = lp.evaluate(model, examples, *interventions, **options).rows
        return np.concatenate(rows["loglikelihoods"].tail(len(examples)).tolist())

    clean = scores(cache=tmp_path)
    assert list(tmp_path.iterdir()), "the clean run must be cached, or nothing could be stale"
    with lp.apply(model, edit):
        inside = scores(cache=tmp_path)
    np.testing.assert_allclose(inside, scores({"e": edit}), atol=1e-4)
    assert not np.allclose(inside, clean, atol=1e-3)


def test_a_result_lists_the_hooks_in_force(folder_of, backend, examples):
    model = lp.load_model(folder_of("llama"), backend=backend)
    assert lp.logit_lens(model, examples).meta["hooks"] == []
    with lp.apply(model, lp.prune(model, "magnitude")):
        (line,) = lp.logit_lens(model, examples).meta["hooks"]
    assert "magnitude" in line
    model.add_hook("blocks.1.hook_resid_post", lambda x, hook: 2 * x)
    (line,) = lp.logit_lens(model, examples).meta["hooks"]
    assert line.startswith("blocks.1.hook_")


def test_the_recorded_revision_is_the_one_loaded_or_none(
    folder_of, examples, tmp_path, monkeypatch
):
    from transformer_lens.model_bridge import TransformerBridge

    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate({"main": "a" * 40, "step1000": "b" * 40}.items()):
        shutil.copytree(folder_of("llama", seed), repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def revision(model):
        return lp.logit_lens(model, examples).meta["model"]["revision"]

    assert revision(lp.load_model("someone/tiny", revision="step1000")) == "b" * 40
    assert revision(lp.load_model("someone/tiny")) == "a" * 40
    booted = TransformerBridge.boot_transformers("someone/tiny", revision="step1000", device="cpu")
    assert revision(booted) in (None, "b" * 40)


@pytest.fixture(scope="module")
def six_layers(tmp_path_factory):
    return tiny.build("llama", tmp_path_factory.mktemp("six"), num_hidden_layers=6)


def fitted(model, folder):
    """Probes and a tuned lens that have been through their files, and a call that uses each."""
    examples = lp.load_task("capitals", limit=12)
    with warnings.catch_warnings(action="ignore"):
        probes = lp.fit_probes(model, examples, labels=[0, 1] * 6).save(folder / "probes")
    lens = lp.train_tuned_lens(model, [tiny.TEXT] * 2, steps=1, length=16).save(folder / "lens")
    return (
        lambda other: lp.load_probes(probes).predict(other, examples),
        lambda other: lp.load_tuned_lens(other, lens),
    )


@pytest.mark.parametrize("change", ["three MLPs", "one element", "a norm", "the embedding"])
def test_probes_and_lenses_refuse_a_model_that_differs_anywhere(six_layers, tmp_path, change):
    model = lp.load_model(six_layers)
    uses = fitted(model, tmp_path)
    for use in uses:
        use(model)
    if change == "three MLPs":
        for layer in (1, 2, 4):
            for parameter in model.blocks[layer].mlp.parameters():
                parameter.data.copy_(parameter.data.flip(0))
    elif change == "one element":
        output_projection(model, 4)[1, 2, 3] += 0.01
    elif change == "a norm":
        model.blocks[2].ln1.original_component.weight.data *= 2
    else:
        next(model.embed.parameters()).data[7] = 0
    for use in uses:
        with pytest.raises(ValueError, match="another model"):
            use(model)


@pytest.mark.parametrize("made_in", ["float32", "bfloat16", "float16"])
def test_probes_and_lenses_serve_every_dtype_and_model_class(six_layers, load, tmp_path, made_in):
    uses = fitted(lp.load_model(six_layers, dtype=made_in), tmp_path)
    for dtype in ("float32", "bfloat16", "float16"):
        for backend in BACKENDS:
            model = lp.load_model(six_layers, dtype=dtype, backend=backend)
            for use in uses:
                use(model)
            output_projection(model, 1).neg_()
            with pytest.raises(ValueError, match="another model"):
                uses[1](model)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "opt", "phi3", "gpt_oss", "gemma3"])
def test_a_model_is_recognised_after_use_and_when_loaded_again(
    load, folder_of, examples, architecture
):
    from lens_probes.engine.runner import Runner
    from lens_probes.models import identity

    used = load(architecture)
    lp.generate(used, examples, {"e": lp.prune(used, "magnitude", only="attn")}, max_new_tokens=2)
    runner = Runner(used)
    assert runner.checksum == Runner(lp.load_model(folder_of(architecture))).checksum
    assert runner.checksum != Runner(load(architecture, seed=1)).checksum
    half = Runner(lp.load_model(folder_of(architecture), dtype="bfloat16"))
    identity.require_same(half.net, identity.signature(runner.net), "These probes")
