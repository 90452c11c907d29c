"""Models that are built differently: each feature is right, or refused with its cause."""

import numpy as np
import pytest
import torch

import lens_probes as lp
from tests import oracle, tiny
from tests.conftest import BACKENDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
needs_version_4 = pytest.mark.skipif(
    "hooked" in BACKENDS, reason="TransformerLens 3.9 cannot run it"
)


def scores(model, examples, intervention):
    rows = lp.evaluate(model, examples, {"e": intervention}, bos=False).rows
    clean, edited = (
        np.concatenate(r["loglikelihoods"].tolist()) for _, r in rows.groupby("condition")
    )
    assert np.abs(clean - edited).max() > 1e-3
    return edited


SHORTCUTS = {"key-value cache", "fast path", "starting at the first edited token"}


def failing(model):
    return lp.check_model(model).query("not works").set_index("feature")["note"].to_dict()


def test_latent_attention_loses_the_named_head_also_in_screens_and_exports(
    load, folder_of, examples, tmp_path
):
    model, hf = load("deepseek_v2"), tiny.plain(folder_of("deepseek_v2"))
    edit = lp.scale_heads((1, 2))
    with oracle.editing_z(hf, 1, lambda z: z[:, 2].zero_()):
        expected = [score for e in examples for score in oracle.choice_scores(hf, e)]
    np.testing.assert_allclose(scores(model, examples, edit), expected, atol=2e-4)
    exported = tiny.plain(lp.save_pretrained(model, edit, tmp_path / "out"))
    found = [score for e in examples for score in oracle.choice_scores(exported, e)]
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize(
    "architecture", ["deepseek_v2", "gpt_oss", pytest.param("qwen3_5_text", marks=needs_version_4)]
)
def test_the_screen_estimates_a_small_edit_of_each_head(load, architecture, examples):
    def changes(**options):
        result = lp.sweep_heads(
            load(architecture),
            examples,
            ablate=lambda heads: lp.scale_heads(heads, 0.999),
            metric="loss",
            **options,
        )
        return result.summary().set_index(["layer", "head"])["delta"]

    exact, screened = changes(), changes(screen=1)
    assert list(exact.index) == list(screened.index)
    np.testing.assert_allclose(screened, exact, atol=0.05 * exact.abs().max())


def test_matrices_that_cannot_be_pruned_are_named(load, examples, tokens):
    model = load("deepseek_v2")
    with pytest.raises(ValueError, match=r"attn\.q_proj.*attn\.kv_b_proj"):
        lp.prune(model, "wanda", calibration=tokens, only="attn")
    pruned = lp.prune(model, "wanda", calibration=tokens, sparsity={"attn.o": 0.5})
    assert any(
        "attn.kv_b_proj" in w for w in lp.logit_lens(model, examples, {"p": pruned}).warnings
    )


@needs_version_4
def test_a_hybrid_is_edited_where_it_has_attention_and_refused_elsewhere(load, examples, tokens):
    model = load("qwen3_5_text")
    assert {head.layer for head in lp.sweep_heads(model, examples).heads} == {3}
    assert len(lp.search_heads(model, examples, k=2).heads) == 2
    assert set(lp.sweep_knockout(model, examples, 1).rows["layer"]) == {3}
    assert lp.prune(model, "wanda", calibration=tokens, only="mlp").table["sparsity"].max() == 0.5
    for edit in (lp.scale_heads("0.1"), lp.knockout(1, layers=[0, 3])):
        with pytest.raises(ValueError, match=r"Layer 0 .* has no attention heads.*\[3\]"):
            lp.logit_lens(model, examples, {"e": edit})
    with pytest.raises(ValueError, match=r"layers=\[3\]"):
        lp.logit_lens(model, examples, {"e": lp.knockout(1)})
    notes = failing(model)
    assert set(notes) == {"means at q", "pruning attention", *SHORTCUTS}
    assert "raised ValueError: Layer 0" in notes["fast path"]


def test_control_tokens_with_zero_embeddings_do_not_fool_the_checks(folder_of, backend):
    model = lp.load_model(folder_of("mistral"), backend=backend)
    next(model.embed.parameters()).data[3:60] = 0
    examples = [lp.Example("The capital of Peru is", ["Lima"], ["Lima", "Rome"])]
    for edit in (
        lp.knockout(1),
        lp.knockout(1, when="after_softmax"),
        lp.scale_heads("0.1", site="q"),
    ):
        scores(model, examples, edit)


def test_an_edit_that_would_hit_another_head_is_refused(folder_of, examples):
    model = lp.load_model(folder_of("llama"))
    projection = model.blocks[1].attn.o
    forward, hook_in = projection.forward, projection.hook_in

    def shifted(z):  # The hook point shows every head in its neighbour's place.
        z = hook_in(z.roll(8, -1)).flatten(2).roll(-8, -1)
        return projection.original_component(z)

    vars(projection)["forward"] = shifted
    with pytest.raises(ValueError, match="would not be right in layer 1"):
        lp.logit_lens(model, examples, {"e": lp.scale_heads("1.2")}, fast=False)
    scores(model, examples, lp.scale_heads("0.2"))
    assert forward is not shifted


def test_all_self_checks_together_cost_about_twenty_short_passes(tmp_path):
    from lens_probes.engine.runner import Runner

    model = lp.load_model(tiny.build("llama", tmp_path, num_hidden_layers=12))
    checks, shapes = Runner(model).checks, []
    for block in model.blocks:
        forward = block.forward
        vars(block)["forward"] = lambda resid, *args, forward=forward, **kwargs: (
            shapes.append(resid.shape[:2].numel()) or forward(resid, *args, **kwargs)
        )
    checks.require_causal()
    checks.require_mid()
    checks.require_swappable((0, role) for role in ("q", "k", "v", "o", "gate", "in", "out"))
    assert checks.lens() and checks.fast() and checks.caches() and checks.replays()
    assert not any(checks.edit_problems(site) for site in ("z", "q", "scores", "pattern"))
    print(f"{len(shapes) / 12:.1f} passes")
    assert len(shapes) / 12 <= 20 and max(shapes) <= 24


@pytest.fixture
def with_lora(folder_of, tmp_path):
    """A Hugging Face model with live adapters, and its adapter's folder."""
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.plain(folder_of("llama")), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    return adapted, tmp_path / "adapter"


def test_live_lora_layers_are_read_rightly_and_must_be_merged_for_pruning(
    with_lora, folder_of, examples, tmp_path
):
    from transformer_lens.model_bridge import TransformerBridge

    adapted, adapter = with_lora
    with pytest.raises(ValueError, match=r"Merge first: .*merge_and_unload\(\)"):
        lp.load_model(adapter)
    hf = adapted.get_base_model()
    with oracle.editing_z(hf, 1, lambda z: z[:, 2].zero_()):
        expected = [score for e in examples for score in oracle.choice_scores(hf, e)]
    model = TransformerBridge.boot_transformers(folder_of("llama"), hf_model=hf, device="cpu")
    np.testing.assert_allclose(scores(model, examples, lp.scale_heads("1.2")), expected, atol=2e-4)
    for refused in (
        lambda: lp.prune(model, "magnitude"),
        lambda: lp.save_pretrained(model, lp.scale_heads("1.2"), tmp_path / "out"),
    ):
        with pytest.raises(ValueError, match="Merge first"):
            refused()
    with pytest.warns(UserWarning, match="Not cached"):  # An adapter can be switched off unseen.
        lp.logit_lens(model, examples, cache=tmp_path / "cache")


def test_an_attention_only_toy_works(folder_of, examples, tokens, tmp_path):
    toy = tiny.toy(folder_of("llama"))
    assert set(failing(toy)) - SHORTCUTS == {
        "lens between attention and MLP",
        "pruning MLPs",
    }
    example = examples[-1]
    ids, (gold, rival) = toy.to_tokens(example.prompt), toy.to_tokens(" John Mary")[0, -2:]

    def silence(z, hook):
        z[:, -1, 2] = 0
        return z

    clean = toy(ids)[0, -1]
    ablated = toy.run_with_hooks(ids, fwd_hooks=[("blocks.0.attn.hook_z", silence)])[0, -1]
    rows = lp.attribute_logits(toy, [example]).rows.set_index("component")
    assert len(rows) == 8
    lost = (clean - ablated)[gold] - (clean - ablated)[rival]
    assert rows["ablation_effect"]["L0H2"] == pytest.approx(lost.item(), abs=1e-4)
    lens = lp.logit_lens(toy, [example], cache=tmp_path / "cache").rows
    assert lens["prob"].iloc[-1] == pytest.approx(clean.softmax(-1)[gold].item(), rel=1e-4)
    pair = tokens[:1].repeat(2, 1)
    pair[1, 2] += 1
    with lp.apply(toy, lp.knockout(2)):
        torch.testing.assert_close(*toy(pair)[:, 3:])
    assert not torch.allclose(*toy(pair)[:, 3:], atol=1e-3)
    assert len(lp.sweep_heads(toy, examples, screen=3).heads) == 8
    pruned = lp.prune(toy, "sparsegpt", calibration=tokens)
    scores(toy, examples, pruned)
    with pytest.raises(ValueError, match="no Hugging Face architecture"):
        pruned.save_pretrained(tmp_path / "out")


class Autoencoder(torch.nn.Module):
    """Stands in for an SAE, which its library puts in a hook point's place."""

    def __init__(self):
        from transformer_lens.hook_points import HookPoint

        super().__init__()
        self.hook_sae_input = HookPoint()

    def forward(self, x):
        return self.hook_sae_input(x).relu()


@pytest.mark.skipif("hooked" not in BACKENDS, reason="needs HookedTransformer")
@pytest.mark.parametrize("set_up", [True, False])
@pytest.mark.parametrize("place", ["hook_resid_post", "attn.hook_z"])
def test_a_spliced_autoencoder_is_part_of_the_model(folder_of, load, examples, place, set_up):
    model, name = lp.load_model(folder_of("llama"), backend="hooked"), f"blocks.1.{place}"
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, Autoencoder())
    if set_up:
        model.setup()
    edits, intact = {"e": lp.scale_heads("0.1")}, load("llama", "hooked")
    with intact.hooks([(name, lambda x, hook: x.relu())]):
        expected = lp.logit_lens(intact, examples, edits).rows["prob"]
    result = lp.logit_lens(model, examples, edits)
    np.testing.assert_allclose(result.rows["prob"], expected, rtol=1e-4)
    assert "Autoencoder" in result.meta["hooks"][0]
    if place == "attn.hook_z":
        with pytest.raises(ValueError, match=r"spliced SAE|no effect"):
            lp.logit_lens(model, examples, {"e": lp.scale_heads("1.1")})
    assert not [note for note in failing(model).values() if note.startswith("It raised")]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_wanda_is_the_same_with_per_head_results_on(folder_of, backend, tokens, architecture):
    model = lp.load_model(folder_of(architecture), backend=backend)
    expected = lp.prune(model, "wanda", calibration=tokens).matrices
    model.set_use_attn_result(True)
    torch.testing.assert_close(
        dict(lp.prune(model, "wanda", calibration=tokens).matrices), expected
    )


def test_tied_logits_rank_as_argmax_does(folder_of, backend):
    model = lp.load_model(folder_of("llama"), backend=backend, dtype="bfloat16")
    prompt, words = "The capital of Peru is", ["Lima", "Rome"]
    tied = [model.to_single_token(f" {word}") for word in words]
    unembedding = next(p for p in model.unembed.parameters() if p.ndim == 2).data
    unembedding = unembedding if len(unembedding) == tiny.VOCAB else unembedding.T
    unembedding[tied] = 2 * unembedding[model(prompt)[0, -1].argmax()]
    logits = model(prompt)[0, -1]
    assert logits[tied[0]] == logits[tied[1]] == logits.max()
    rows = lp.logit_lens(model, [lp.Example(prompt, [word]) for word in words]).rows
    last = rows[rows["layer"] == tiny.LAYERS - 1]
    assert last["correct"].tolist() == [token == logits.argmax() for token in tied]
    assert sorted(last["rank"]) == [1, 2]
