"""One view of both TransformerLens model classes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lens_probes.head import Head

Model = Any  # A HookedTransformer or a TransformerBridge; no one release exports both for good.
Hook = tuple[str, Callable[..., Any]]

SITES = {
    "pre": "hook_resid_pre",
    "q": "attn.hook_q",
    "rotated_q": "attn.hook_rot_q",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "attn": "hook_attn_out",
    "mid": "hook_resid_mid",
    "mlp": "hook_mlp_out",
    "post": "hook_resid_post",
}


class Stop(Exception):
    """Raised in a hook to end a pass that has computed all that is wanted."""


class Network:
    """What the rest of the package needs from a model. It keeps no state on the model."""

    def __init__(self, model: Model) -> None:
        check_version()
        classes = {cls.__name__ for cls in type(model).__mro__}
        if not classes & {"HookedTransformer", "TransformerBridge"}:
            raise TypeError(
                f"Expected a HookedTransformer or a TransformerBridge, not {type(model).__name__}. "
                "Load a decoder-only language model with lens_probes.load_model(name)."
            )
        self.model = model
        self.cfg = model.cfg
        self.is_bridge = "TransformerBridge" in classes
        self.hf_config = model.original_model.config if self.is_bridge else None
        if self.hf_config is not None:
            refuse_unsupported(self.hf_config)
        if model.tokenizer is None:
            raise ValueError("This model has no tokenizer. Give it one with set_tokenizer.")
        self.blocks: list[Any] = list(model.blocks)
        self.n_layers = len(self.blocks)
        self.n_heads: int = self.cfg.n_heads
        self.d_head: int = self.cfg.d_head
        self.n_ctx: int = self.cfg.n_ctx
        parameter = next(model.embed.parameters())
        self.device, self.dtype = parameter.device, parameter.dtype

    @property
    def name(self) -> str:
        """The hub name or folder that the model came from."""
        if self.hf_config is not None:
            return str(self.hf_config.name_or_path or self.cfg.model_name)
        return str(self.cfg.tokenizer_name or self.cfg.model_name)

    @property
    def heads(self) -> list[Head]:
        return [Head(layer, head) for layer in range(self.n_layers) for head in range(self.n_heads)]

    def check_heads(self, heads: Iterable[Head]) -> None:
        for layer, head in heads:
            if not (0 <= layer < self.n_layers and 0 <= head < self.n_heads):
                raise ValueError(
                    f"Head({layer}, {head}) does not exist: this model has layers "
                    f"0-{self.n_layers - 1} and heads 0-{self.n_heads - 1}."
                )

    def check_layers(self, layers: Iterable[int]) -> None:
        for layer in layers:
            if layer not in range(self.n_layers):
                raise ValueError(
                    f"Layer {layer!r} does not exist: this model has layers 0-{self.n_layers - 1}."
                )

    @cached_property
    def points(self) -> dict[str, Any]:
        """Hook points by name, aliases included."""
        return dict(self.model.hook_dict)

    def hook_name(self, layer: int, site: str) -> str:
        name = f"blocks.{layer}.{SITES[site]}"
        if name not in self.points:
            parallel = site == "mid" and self.cfg.parallel_attn_mlp
            why = ": its attention and MLP run side by side" if parallel else ""
            raise ValueError(f"{self.name} has no {name}{why}.")
        return name

    @property
    def query_norm(self) -> str | None:
        """Whether queries are normalised per `"head"`, over the whole `"layer"`, or not at all."""
        norm = getattr(self.blocks[0].attn, "q_norm", None)
        if norm is None:
            return None
        sizes = {parameter.shape[-1] for parameter in norm.parameters()}
        return "head" if sizes <= {self.d_head} else "layer"

    @contextmanager
    def hooked(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Attach hooks, and afterwards remove exactly those."""

        def detach(point: Any, handle: Any) -> None:
            handle.hook.remove()
            point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]

        with ExitStack() as stack:
            for name, function in hooks:
                point = self.points[name]
                # Permanent, so that a reset_hooks() in the user's code cannot silently drop it.
                point.add_hook(function, is_permanent=True)
                stack.callback(detach, point, point.fwd_hooks[-1])
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout and no gradients."""
        roots = [self.model, self.model.original_model] if self.is_bridge else [self.model]
        training = [module for root in roots for module in root.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def __call__(self, tokens: Int[Tensor, "batch pos"], **options: Any) -> Any:
        """The model's own forward pass. Right padding needs no mask: nothing attends ahead."""
        tokens = tokens.to(self.device)
        options.setdefault("attention_mask", torch.ones_like(tokens))
        if self.is_bridge:
            options.setdefault("use_cache", False)
        return self.model(tokens, **options)

    def run_blocks(
        self, tokens: Int[Tensor, "batch pos"], **options: Any
    ) -> Float[Tensor, "batch pos d_model"]:
        """A forward pass that ends before the final norm."""
        outputs = []

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            outputs.append(hidden_of(output))
            raise Stop

        with self.blocks[-1].register_forward_hook(leave), suppress(Stop):
            self(tokens, **options)
        return outputs[0]

    def normalise(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        """The final norm, with statistics taken afresh from each row."""
        norm = getattr(self.model, "ln_final", None)
        return resid if norm is None else norm(self._onto(norm, resid)[None])[0]

    def unembed(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
        """Logits, in float32: the final norm, the output head and any soft cap."""
        head = self.model.unembed
        normed = self._onto(head, self.normalise(resid))[None]
        if self.is_bridge:
            logits = head(normed)[0].float()
        else:  # Its own forward pass would copy the whole of W_U at every call.
            product = nn.functional.linear(head.hook_in(normed), head.W_U.T, head.b_U)
            logits = head.hook_out(product)[0].float()
        cap = getattr(self.cfg, "output_logits_soft_cap", None) or 0
        return cap * torch.tanh(logits / cap) if cap > 0 else logits

    def _onto(self, module: nn.Module, values: Tensor) -> Tensor:
        parameter = next(module.parameters(), values)
        device = values.device if parameter.is_meta else parameter.device
        return values.to(device, self.dtype)


def hidden_of(output: Any) -> Float[Tensor, "batch pos d_model"]:
    """The hidden states in a block's output, which may come first in a tuple."""
    return output if isinstance(output, Tensor) else output[0]


def check_version() -> None:
    found = version("transformer-lens")
    if tuple(int(part) for part in found.split(".")[:2]) < (3, 9):
        raise ValueError(
            f"lens_probes needs TransformerLens 3.9 or later, and {found} is installed. "
            "3.9 still has HookedTransformer: pip install 'transformer-lens==3.9.*'."
        )


def refuse_unsupported(config: Any) -> None:
    """Say plainly why a Hugging Face configuration is out of reach."""
    name = config.name_or_path or config.model_type
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"{name} is an encoder-decoder model. No part of lens_probes works on it: "
            "every readout needs a decoder-only language model."
        )
    architectures = config.architectures or ["ForCausalLM"]
    endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    if not architectures[0].endswith(endings):
        raise ValueError(
            f"{name} is an encoder or has no next-token head ({architectures[0]}). No part of "
            "lens_probes works on it: every readout needs a decoder-only language model."
        )
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"{name} is quantised. Packed weights cannot be pruned or exported, and the readouts "
            "are unchecked on them. Load the unquantised checkpoint, in bfloat16 if need be."
        )
