"""Tiny random checkpoints of many architectures, with norm gains and biases that matter."""

from importlib.metadata import version

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = (
    "The capital of France is Paris . The capital of Peru is Lima . What is the capital of Spain ? "
    "When John and Mary went to the shop , John gave a drink to Mary . Q: A: yes no I don't know "
    "Madrid Rome Italy True False Question Answer"
)
CHAT = (
    "{% for m in messages %}<s>{{ m['role'] }}\n{{ m['content'] | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
VOCAB, CONTEXT, LAYERS, HEADS = 384, 256, 3, 4

_SIZE = dict(hidden_size=32, num_hidden_layers=LAYERS, num_attention_heads=HEADS)
_PLAIN = dict(_SIZE, intermediate_size=48, max_position_embeddings=CONTEXT)
_GQA = dict(_PLAIN, num_key_value_heads=2)
_GPT = dict(n_embd=32, n_layer=LAYERS, n_head=HEADS, n_positions=CONTEXT)
_MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=16)
_IDS = dict(vocab_size=VOCAB, bos_token_id=0, eos_token_id=1, pad_token_id=1)
ARCHITECTURES = {
    "gpt2": dict(_GPT, n_ctx=CONTEXT),
    "gpt_neox": _PLAIN,
    "gptj": dict(_GPT, rotary_dim=4),
    "opt": dict(_SIZE, ffn_dim=48, word_embed_proj_dim=32, max_position_embeddings=CONTEXT),
    "bloom": dict(hidden_size=32, n_layer=LAYERS, n_head=HEADS),
    "llama": _GQA,
    "mistral": dict(_GQA, sliding_window=5),
    "qwen2": _GQA,
    "qwen3": dict(_GQA, head_dim=16),
    "gemma2": dict(_GQA, head_dim=8, sliding_window=5, final_logit_softcapping=2.0),
    "gemma3_text": dict(_GQA, head_dim=8, sliding_window=5, layer_types=_MIXED),
    "phi3": _GQA,
    "olmo2": _GQA,
    "mixtral": dict(_GQA, num_local_experts=3, num_experts_per_tok=2),
    "gpt_oss": dict(
        _GQA,
        head_dim=16,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=6,
        max_position_embeddings=131072,
    ),
    "qwen3_moe": dict(_GQA, **_EXPERTS, head_dim=16, num_experts=4),
    "qwen3_5_text": dict(
        _GQA,
        num_hidden_layers=4,
        head_dim=32,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        rope_parameters=dict(
            rope_type="default",
            rope_theta=10000.0,
            partial_rotary_factor=0.25,
            mrope_section=[2, 1, 1],
            mrope_interleaved=True,
        ),
    ),
    "deepseek_v2": dict(
        _PLAIN,
        **_EXPERTS,
        num_key_value_heads=4,
        q_lora_rank=None,
        kv_lora_rank=16,
        qk_nope_head_dim=8,
        qk_rope_head_dim=4,
        v_head_dim=8,
        n_routed_experts=4,
        n_shared_experts=1,
        first_k_dense_replace=1,
        n_group=1,
        topk_group=1,
    ),
    "falcon": dict(
        _SIZE,
        max_position_embeddings=CONTEXT,
        multi_query=True,
        parallel_attn=True,
        bias=False,
        new_decoder_architecture=False,
    ),
    "phi": dict(_PLAIN, partial_rotary_factor=0.5),
    "gpt_neo": dict(
        hidden_size=32,
        intermediate_size=48,
        max_position_embeddings=CONTEXT,
        num_layers=4,
        num_heads=HEADS,
        attention_types=[[["global", "local"], 2]],
        window_size=6,
    ),
    "granite": dict(
        _GQA,
        residual_multiplier=0.22,
        embedding_multiplier=12.0,
        attention_multiplier=0.125,
        logits_scaling=8.0,
    ),
    "gemma3": dict(
        mm_tokens_per_image=4,
        image_token_index=383,
        boi_token_index=381,
        eoi_token_index=382,
        text_config=dict(_GQA, **_IDS, head_dim=8, sliding_window=6, layer_types=_MIXED),
        vision_config=dict(
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            image_size=28,
            patch_size=7,
        ),
    ),
}
# An attention-only model of TransformerLens's own, as teachers build them.
NOT_HOOKED = (
    *("gemma2", "gemma3_text", "olmo2", "qwen3_moe", "qwen3_5_text", "deepseek_v2", "falcon"),
    *("phi", "gpt_neo", "granite", "gemma3"),
)
TOY = dict(
    n_layers=2,
    n_heads=HEADS,
    d_model=32,
    d_head=8,
    n_ctx=64,
    d_vocab=VOCAB,
    attn_only=True,
    normalization_type="LN",
    initializer_range=0.3,
)


def require_support(architecture, backend):
    if backend == "hooked" and architecture in NOT_HOOKED:
        pytest.skip("HookedTransformer cannot load it; test_conformance checks the refusal")


def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<s>", "</s>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([TEXT], trainer)
    core.add_tokens([f"<unused{i}>" for i in range(VOCAB - core.get_vocab_size())])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


def build(architecture, folder, seed=0, **overrides):
    options = _IDS | ARCHITECTURES.get(architecture, _PLAIN) | overrides
    config = transformers.AutoConfig.for_model(architecture, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith("weight"):
                parameter.uniform_(0.3, 2.0, generator=generator)
            else:
                parameter.normal_(0.0, 0.2, generator=generator)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def toy(folder):
    """In whichever class this TransformerLens builds its own models. `folder` has a tokenizer."""
    import transformer_lens

    vocabulary = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if version("transformer-lens")[0] in "23":
            return transformer_lens.HookedTransformer(TOY | {"device": "cpu"}, vocabulary)
        from transformer_lens.model_bridge import TransformerBridge

        return TransformerBridge.boot_native(dict(TOY), tokenizer=vocabulary, device="cpu")


def plain(folder):
    """The checkpoint in Hugging Face alone: the judge of most tests."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, attn_implementation="eager", dtype=torch.float32).eval()
