"""Load a model unprocessed, and remember how, so that a worker can do the same."""

from __future__ import annotations

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch

from lens_probes.arguments import one_of
from lens_probes.models.network import Model, Network, check_version, refuse_unsupported

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_NO_PROCESSING = dict.fromkeys(
    ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"), False
)
_recipes: WeakKeyDictionary[Model, dict[str, Any]] = WeakKeyDictionary()


def load_model(
    name_or_folder: str | Path,
    *,
    backend: Literal["bridge", "hooked"] = "bridge",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a decoder-only model with unprocessed weights, in eval mode.

    A convenience only: every function also takes a model that you built yourself.

    Args:
        name_or_folder: A Hugging Face name, or a checkpoint folder.
        backend: `"bridge"` for a TransformerBridge, `"hooked"` for a HookedTransformer
            (TransformerLens 3.9 only).
        device: The CPU unless given.
        dtype: float32 unless given.
        device_map: Spreads a bridge over the devices of one host, such as `"auto"`.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow the checkpoint's own Python code to run.
    """
    one_of("backend", backend, ("bridge", "hooked"))
    if isinstance(dtype, str):
        one_of("dtype", dtype, DTYPES)
        dtype = DTYPES[dtype]
    if device_map is not None and (device is not None or backend == "hooked"):
        raise ValueError("device_map needs backend='bridge' and no device.")
    check_version()
    name = str(name_or_folder)
    options: dict[str, Any] = {"dtype": dtype or torch.float32}
    options |= {"device_map": device_map} if device_map else {"device": str(device or "cpu")}
    hub: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    with quietly():
        refuse_unsupported(read_config(name, **hub))
        if backend == "hooked":
            model = _load_hooked(name, hub, **options)
        else:
            from transformer_lens.model_bridge import TransformerBridge

            model = TransformerBridge.boot_transformers(name, **options, **hub)
            model.original_model.eval()
    model.eval()
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    _recipes[model] = {"name_or_folder": source, "backend": backend, **options, **hub}
    return model


def recipe(net: Network) -> dict[str, Any]:
    """The arguments of `load_model` that gave this model, or that come closest."""
    backend = "bridge" if net.is_bridge else "hooked"
    guess = {"name_or_folder": net.name, "backend": backend, "device": net.device.type}
    return _recipes.get(net.model, guess | {"dtype": net.dtype})


def read_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoConfig

    path = Path(name)
    is_path = path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1
    if is_path and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a checkpoint folder: it has no config.json.")
    try:
        return AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except OSError as error:
        reason = str(error).strip().splitlines()[0]
        raise FileNotFoundError(
            f"No model {name!r}, as a folder or on the hub: {reason}"
        ) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Keep the loaders' chatter and deprecation notices off the user's screen."""
    from transformers.utils import logging as hf_logging

    level, bars = logging.root.manager.disable, hf_logging.is_progress_bar_enabled()
    logging.disable(logging.WARNING)
    hf_logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
        if bars:
            hf_logging.enable_progress_bar()


def _load_hooked(name: str, hub: dict[str, Any], *, dtype: torch.dtype, device: str) -> Model:
    import transformer_lens
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not version("transformer-lens").startswith("3."):
        raise ValueError(
            "TransformerLens 4 has no HookedTransformer. Use backend='bridge', "
            "or pip install 'transformer-lens==3.9.*'."
        )
    from transformer_lens import loading_from_pretrained as loading

    hf = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager", **hub)
    tokenizer = AutoTokenizer.from_pretrained(name, **hub)
    with tempfile.TemporaryDirectory() as neutral:
        listed = _listed_name(name)
        if listed is None:
            # TransformerLens guesses dimensions from words in a path, so it gets one without any.
            hf.config.n_ctx = getattr(hf.config, "max_position_embeddings", 2048)
            hf.config.save_pretrained(neutral)
        source = listed or neutral
        try:
            cfg = loading.get_pretrained_model_config(
                source, fold_ln=False, device=device, dtype=dtype
            )
            weights = loading.get_pretrained_state_dict(source, cfg, hf, dtype=dtype)
        except (NotImplementedError, AttributeError, KeyError) as error:
            raise ValueError(
                f"HookedTransformer cannot load {name}. Use backend='bridge'."
            ) from error
    cfg.tokenizer_name, cfg.model_name = name, Path(name).name
    model = transformer_lens.HookedTransformer(cfg, tokenizer, move_to_device=False)
    model.load_and_process_state_dict(weights, **_NO_PROCESSING)
    model.move_model_modules_to_device()
    with torch.no_grad():
        tokens = torch.arange(3, 15)[None]
        ours, theirs = model(tokens).float().cpu(), hf.eval()(tokens).logits.float()
    distance = (ours.softmax(-1) - theirs.softmax(-1)).abs().sum(-1).max()
    if distance > (0.01 if dtype == torch.float32 else 0.5):
        raise ValueError(
            f"HookedTransformer does not reproduce {name}'s output. Use backend='bridge'."
        )
    return model


def _listed_name(name: str) -> str | None:
    """The name under which HookedTransformer knows a hub model, if it does."""
    from transformer_lens.loading_from_pretrained import get_official_model_name

    if Path(name).is_dir():
        return None
    try:
        short = name.removeprefix("openai-community/").removeprefix("distilbert/")
        return str(get_official_model_name(short))
    except ValueError:
        return None
