"""Which tokens to use: BOS, the end of a generation, and a sample for the self-checks."""

from __future__ import annotations

from functools import cache

import torch

from lens_probes.models import user_hooks
from lens_probes.models.careful_loading import quietly
from lens_probes.models.network import Network

_SAMPLE_TEXT = "When Mary went home after work, John gave her two old books about Paris and Rome."


def lens_adds_bos(net: Network) -> bool:
    return bool(net.cfg.default_prepend_bos)


def hugging_face_adds_bos(net: Network) -> bool:
    """TransformerLens alters its tokenizer to always add BOS, so ask a fresh one."""
    source = net.model.tokenizer.name_or_path
    adds_bos = _fresh_tokenizer_adds_bos(source) if source else None
    if adds_bos is None:
        raise ValueError(
            "Cannot tell whether Hugging Face would add a BOS token, because this tokenizer "
            "was not loaded from a name or folder. Pass bos=True or bos=False."
        )
    return adds_bos


def end_tokens(net: Network) -> frozenset[int]:
    """The tokens that end a generation."""
    listed = getattr(net.generation_config, "eos_token_id", None)
    ids = [net.model.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return frozenset(token for token in ids if token is not None)


def sample_text(net: Network, length: int) -> list[int]:
    """Distinct tokens of a real sentence. Fixed ids could be control tokens with zero embeddings.

    Where the tokenizer knows too few of its words, others from the vocabulary fill up.
    """
    sentence = net.model.tokenizer(_SAMPLE_TEXT, add_special_tokens=False)["input_ids"]
    size = net.cfg.d_vocab
    others = [*range(size // 2, size, max(1, size // 64)), *range(min(size, 32))]
    candidates = [token for token in dict.fromkeys(sentence + others) if token < size]
    with torch.no_grad(), user_hooks.bare(net):
        embedded = net.model.embed(torch.tensor([candidates], device=net.device))[0]
    is_alive = (embedded != 0).any(-1).tolist()
    alive = [token for token, kept in zip(candidates, is_alive, strict=True) if kept] or candidates
    return [alive[index % len(alive)] for index in range(length)]


@cache
def _fresh_tokenizer_adds_bos(source: str) -> bool | None:
    from transformers import AutoTokenizer

    for local_only in (True, False):
        try:
            with quietly():
                tokenizer = AutoTokenizer.from_pretrained(
                    source, local_files_only=local_only, trust_remote_code=False
                )
        except (OSError, ValueError):
            continue
        usual, bare = tokenizer("a"), tokenizer("a", add_special_tokens=False)
        return bool(usual["input_ids"][0] != bare["input_ids"][0])
    return None
