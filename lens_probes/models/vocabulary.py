"""The special tokens that TransformerLens and Hugging Face each would use."""

from __future__ import annotations

from functools import cache

from lens_probes.models.loading import quietly
from lens_probes.models.network import Network


def lens_adds_bos(net: Network) -> bool:
    return bool(net.cfg.default_prepend_bos)


def hugging_face_adds_bos(net: Network) -> bool:
    """TransformerLens alters its tokenizer to always add BOS, so ask a fresh one."""
    tokenizer = net.model.tokenizer
    answer = _adds_bos(tokenizer.name_or_path) if tokenizer.name_or_path else None
    if answer is None:
        raise ValueError(
            "Cannot tell whether Hugging Face would add a BOS token, because this tokenizer "
            "was not loaded from a name or folder. Pass bos=True or bos=False."
        )
    return answer


def end_tokens(net: Network) -> frozenset[int]:
    """The tokens that end a generation."""
    settings = (
        getattr(net.model.original_model, "generation_config", None) if net.is_bridge else None
    )
    listed = getattr(settings, "eos_token_id", None)
    ids = [net.model.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return frozenset(token for token in ids if token is not None)


@cache
def _adds_bos(source: str) -> bool | None:
    from transformers import AutoTokenizer

    for local in (True, False):
        try:
            with quietly():
                fresh = AutoTokenizer.from_pretrained(
                    source, local_files_only=local, trust_remote_code=False
                )
        except (OSError, ValueError):
            continue
        return bool(
            fresh("a")["input_ids"][0] != fresh("a", add_special_tokens=False)["input_ids"][0]
        )
    return None
