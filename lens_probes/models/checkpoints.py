"""To and from ordinary Hugging Face checkpoints. Each conversion is checked by running both sides."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from lens_probes.models import user_hooks, weights
from lens_probes.models.loading import load_model, quietly, read_config, recipe
from lens_probes.models.network import Network
from lens_probes.models.weights import Matrix, Slot

_TOKENS = torch.arange(3, 19)[None]


def write_checkpoint(net: Network, matrices: Mapping[Slot, Tensor], folder: Path) -> Path:
    """Save the model with these matrices in place of its own."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    weights.require_unprocessed(net)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(
            f"{folder} is not an empty folder. A checkpoint is never written over files."
        )
    expected = _log_probs(net, matrices)
    bridge = net
    if not net.is_bridge:  # A HookedTransformer has forgotten the checkpoint's layout.
        loading: dict[str, Any] = {**recipe(net), "backend": "bridge", "device": "cpu"}
        bridge = Network(load_model(**loading))
    with quietly():
        hf = AutoModelForCausalLM.from_config(
            copy.deepcopy(bridge.hf_config), dtype=net.dtype, attn_implementation="eager"
        )
        wrapped = torch.nn.Module.state_dict(bridge.model.original_model)
        state = {name.replace("._original_component", ""): value for name, value in wrapped.items()}
        hf.load_state_dict(
            {name: state[name] for name in hf.state_dict() if name in state}, strict=False
        )
        stored = {name: value for name, value in hf.state_dict().items() if value.ndim == 2}
        for layer in range(net.n_layers):
            own = [value for name, value in stored.items() if f".{layer}." in name]
            for matrix in weights.matrices(bridge, layer):
                if any((layer, role) in matrices for role in matrix.roles):
                    _overwrite(own, bridge, matrix, matrices)
        with torch.no_grad():
            found = hf.eval()(_TOKENS).logits.float().log_softmax(-1)
        if not _agree(found, expected, net.dtype):
            raise ValueError(
                f"Cannot export {net.name}: the checkpoint would not give the model's output."
            )
        hf.config.output_attentions = False
        hf.generation_config = bridge.model.original_model.generation_config
        source = net.model.tokenizer.name_or_path
        # TransformerLens's copy of the tokenizer always adds BOS; the original may not.
        tokenizer = AutoTokenizer.from_pretrained(source) if source else net.model.tokenizer
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "checkpoint")
            hf.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            os.replace(draft, folder)
    return folder


def read_checkpoint(net: Network, folder: Path) -> dict[Slot, Tensor]:
    """The block matrices in which a checkpoint of this model differs from it."""
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoModelForCausalLM

    weights.require_unprocessed(net)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} is not a checkpoint folder: it has no config.json.")
    refusal = f"{folder} is a checkpoint of another model than {net.name}"
    with quietly():
        stored = read_config(str(folder)).dtype or torch.float32
        hf = AutoModelForCausalLM.from_pretrained(
            folder, dtype=net.dtype, attn_implementation="eager", weights_only=True
        )
        tokenizer = copy.deepcopy(net.model.tokenizer)
        other = Network(
            TransformerBridge.boot_transformers(
                str(folder), hf_model=hf, tokenizer=tokenizer, dtype=net.dtype, device="cpu"
            )
        )
    slots = weights.slots(net)
    if weights.slots(other) != slots or any(
        weights.read(other, s).shape != weights.read(net, s).shape for s in slots
    ):
        raise ValueError(f"{refusal}: its matrices have other shapes.")
    coarsest = min(stored, net.dtype, key=lambda dtype: dtype.itemsize)
    changed = {}
    for slot in slots:
        found, own = weights.read(other, slot), weights.read(net, slot).cpu()
        differs = found.to(coarsest) != own.to(coarsest)  # Rounding on saving is no change.
        if differs.any():
            changed[slot] = torch.where(differs, found, own)
    if not _agree(_log_probs(other, {}), _log_probs(net, changed), coarsest):
        raise ValueError(f"{refusal}: it differs in more than the blocks' matrices.")
    return changed


def _overwrite(
    stored: list[Tensor], bridge: Network, matrix: Matrix, new: Mapping[Slot, Tensor]
) -> None:
    """Find a matrix among a block's stored tensors by its old values, whatever their layout."""
    old = [weights.read(bridge, (matrix.layer, role)).cpu() for role in matrix.roles]
    fresh = [
        new.get((matrix.layer, role), part) for role, part in zip(matrix.roles, old, strict=True)
    ]

    def by_head(parts: list[Tensor]) -> Tensor:
        return rearrange(parts, "part (head d) i -> (head part d) i", head=bridge.n_heads)

    layouts: list[Any] = (
        [torch.cat, by_head] if len(old) == 3 and old[0].shape == old[1].shape else [torch.cat]
    )
    for layout in layouts:
        wanted = layout(old)
        for view in (view for tensor in stored for view in (tensor, tensor.T)):
            if view.shape == wanted.shape and torch.equal(view, wanted):
                view.copy_(layout(fresh))
                return
    raise ValueError(
        f"Cannot export {bridge.name}: {matrix.name} of layer {matrix.layer} is not in its "
        "checkpoint."
    )


def _log_probs(net: Network, matrices: Mapping[Slot, Tensor]) -> Float[Tensor, "1 pos vocab"]:
    with net.evaluating(), user_hooks.bare(net), weights.swapped(net, matrices, park=True):
        return net(_TOKENS).float().log_softmax(-1).cpu()


def _agree(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of log-probabilities differ by no more than this precision explains."""
    tolerance = {torch.bfloat16: 0.25, torch.float16: 0.05}.get(dtype, 0.003)
    return first.shape == second.shape and bool((first - second).abs().mean() <= tolerance)
