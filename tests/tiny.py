"""Tiny random checkpoints of many architectures, with norm gains and biases that matter."""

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
}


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
    ids = dict(vocab_size=VOCAB, bos_token_id=0, eos_token_id=1, pad_token_id=1)
    options = ids | ARCHITECTURES.get(architecture, _PLAIN) | overrides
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


def plain(folder):
    """The checkpoint in Hugging Face alone: the judge of most tests."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, attn_implementation="eager", dtype=torch.float32).eval()
