"""Tell one model from another."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache

from lens_probes.models import weights
from lens_probes.models.loading import recipe
from lens_probes.models.network import Network
from lens_probes.models.vocabulary import end_tokens


def describe(net: Network) -> dict[str, Any]:
    """What a result records about its model."""
    return {
        "name": net.name,
        "revision": _revision(net),
        "backend": "bridge" if net.is_bridge else "hooked",
        "weight_processing": "processed" if weights.is_processed(net) else "none",
        "dtype": str(net.dtype).removeprefix("torch."),
        "device": net.device.type,
        "n_layers": net.n_layers,
        "n_heads": net.n_heads,
    }


def _revision(net: Network) -> str | None:
    """The hub commit that the download cache holds for this model; None for a folder."""
    asked = recipe(net).get("revision")
    if not Path(net.name).exists():
        with suppress(ValueError):
            path = try_to_load_from_cache(net.name, "config.json", revision=asked)
            if isinstance(path, str):
                return Path(path).parent.name
    return asked


def signature(net: Network) -> dict[str, Any]:
    """A sample of the weights that is the same in both model classes, and nearly so in any dtype."""
    sample = []
    for slot in weights.slots(net):
        if slot[0] in (0, net.n_layers // 2, net.n_layers - 1):
            matrix = weights.read(net, slot)
            rows, columns = (torch.linspace(0, size - 1, 16).long() for size in matrix.shape)
            sample += matrix[rows, columns].float().tolist()
    return {"name": net.name, "processed": weights.is_processed(net), "sample": sample}


def require_same(net: Network, made_with: dict[str, Any], what: str) -> None:
    """Refuse something that was made with another model, even one of the same shape."""
    now = signature(net)
    if now["processed"] != made_with["processed"]:
        state = "processed" if made_with["processed"] else "unprocessed"
        raise ValueError(
            f"{what} belong to {made_with['name']} with {state} weights. Load it that way."
        )
    same = len(now["sample"]) == len(made_with["sample"]) and np.allclose(
        now["sample"], made_with["sample"], rtol=0.01, atol=1e-6
    )
    if not same:
        raise ValueError(
            f"{what} belong to another model ({made_with['name']}): {net.name} has other weights."
        )


def checksum(net: Network) -> str:
    """A digest of the configuration, the vocabulary and every weight, summed bitwise on its own device."""
    config = vars(net.cfg) | (net.hf_config.to_dict() if net.hf_config is not None else {})
    # BOS is a setting of each call, and travels with it.
    incidental = ("name", "device", "path", "version", "hash", "tokenizer", "prepend_bos")
    settings = sorted(
        (key, repr(value))
        for key, value in config.items()
        if isinstance(value, int | float | str | list | dict)
        and not any(word in key for word in incidental)
    )
    digest = hashlib.sha256(repr((settings, net.is_bridge, weights.is_processed(net))).encode())
    tokenizer = net.model.tokenizer
    digest.update(
        repr(
            (
                sorted(tokenizer.get_vocab().items()),
                tokenizer.chat_template,
                sorted(end_tokens(net)),
            )
        ).encode()
    )
    for parameter in net.model.parameters():
        if parameter.is_meta:
            raise ValueError(
                "A model that is offloaded to disk cannot be cached or sent to workers."
            )
        table = parameter.data.reshape(len(parameter), -1)
        for rows in table.split(max(1, 2**22 // max(1, table.shape[1]))):
            bits = rows.view(torch.int16 if rows.element_size() == 2 else torch.int32)
            for axis in (0, 1):
                digest.update(bits.sum(axis, dtype=bits.dtype).cpu().numpy().tobytes())
    return digest.hexdigest()
