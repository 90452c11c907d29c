"""The tuned lens (Belrose et al. 2023): an affine translator before each layer is decoded."""

from __future__ import annotations

import json
import pickle
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.arguments import at_least
from lens_probes.data.text import as_texts
from lens_probes.data.tokens import Item
from lens_probes.engine.passes import ROWS, Pass
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.engine.scoring import divergence
from lens_probes.models import identity
from lens_probes.models.network import Model, Network
from lens_probes.models.weights import is_processed
from lens_probes.results import storage


@dataclass(frozen=True, repr=False)
class TunedLens:
    """Translators h + Ah + b for every layer but the last, which needs none.

    Attributes:
        held_out: After training, each layer's KL(output ‖ lens) on unseen text, in nats per
            token, for `logit_lens` and for `tuned_lens`.
    """

    weight: Float[Tensor, "layer d_model d_model"]
    bias: Float[Tensor, "layer d_model"]
    made_with: dict[str, Any]
    held_out: pd.DataFrame | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"TunedLens({self.made_with['name']!r}, {len(self.bias)} translators)"

    def check(self, net: Network) -> None:
        identity.require_same(net, self.made_with, "These translators")

    def translate(
        self, resid: Float[Tensor, "row d_model"], layer: int
    ) -> Float[Tensor, "row d_model"]:
        if layer == len(self.bias):
            return resid
        return _translate(
            resid, self.weight[layer].to(resid.device), self.bias[layer].to(resid.device)
        )

    def save(self, folder: str | Path) -> Path:
        """Write safetensors and JSON, which `load_tuned_lens` reads."""
        held_out = None if self.held_out is None else self.held_out.to_dict("list")
        tensors = safetensors.torch.save({"weight": self.weight, "bias": self.bias})
        header = {"made_with": self.made_with, "held_out": held_out}
        return storage.write_files(
            Path(folder), "tuned_lens.json", header, {"translators.safetensors": tensors}
        )


def load_tuned_lens(model: Model, folder: str | Path) -> TunedLens:
    """Open a lens saved here, or a checkpoint of the `tuned-lens` project.

    That project's `params.pt` is read as tensors only: no code in it can run. Its translator
    l + 1 reads the input of block l + 1, which is our layer l.
    """
    net, folder = Network(model), Path(folder)
    if (folder / "tuned_lens.json").exists() or not (folder / "params.pt").exists():
        header, files = storage.read_files(folder, "tuned_lens.json", ("made_with", "held_out"))
        tensors = safetensors.torch.load(files["translators.safetensors"])
        held_out = header["held_out"] and pd.DataFrame(header["held_out"])
        lens = TunedLens(tensors["weight"], tensors["bias"], header["made_with"], held_out)
        lens.check(net)
        return lens
    if is_processed(net):
        raise ValueError(
            "Published translators expect unprocessed weights. Use "
            f"lens_probes.load_model({net.name!r})."
        )
    try:
        config = json.loads((folder / "config.json").read_bytes())
        shape, base = (
            (config["num_hidden_layers"], config["d_model"]),
            config["base_model_name_or_path"],
        )
        state = torch.load(folder / "params.pt", map_location="cpu", weights_only=True)
        weight = torch.stack([state[f"{layer}.weight"] for layer in range(1, shape[0])]).float()
        bias = torch.stack(
            [state.get(f"{layer}.bias", torch.zeros(shape[1])) for layer in range(1, shape[0])]
        ).float()
    except (
        KeyError,
        TypeError,
        ValueError,
        RuntimeError,
        EOFError,
        pickle.UnpicklingError,
    ) as error:
        raise ValueError(
            f"{folder} is not a tuned-lens checkpoint of plain tensors ({type(error).__name__})."
        ) from error
    if shape != (net.n_layers, net.cfg.d_model):
        raise ValueError(
            f"{folder} is for {base}, with {shape[0]} layers of width {shape[1]}, not for "
            f"{net.name}."
        )
    if Path(base).name.lower() != Path(net.name).name.lower():
        warnings.warn(
            f"This lens was trained on {base}. It is wrong unless {net.name} is that model.",
            stacklevel=2,
        )
    return TunedLens(weight, bias, identity.signature(net))


def train_tuned_lens(
    model: Model,
    text: Any,
    *,
    steps: int = 250,
    tokens_per_step: int = 256,
    length: int = 64,
    learning_rate: float = 0.1,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> TunedLens:
    """Train each layer's translator to minimise KL(output ‖ lens), with the model frozen.

    The optimiser is the authors': Nesterov momentum 0.9, a linear decay, weight decay 1e-3 and
    gradients clipped at norm 1. They use 2¹⁸ tokens a step; the default here suits a laptop.
    The last tenth of the text is never trained on, and gives `.held_out`.

    Args:
        text: `"wikitext2"`, `"c4"`, a file, or a list of texts.
        length: Tokens in each window of the text.
    """
    at_least(1, steps=steps, tokens_per_step=tokens_per_step, length=length)
    runner = Runner(model, "hugging_face", **options)
    net = runner.net
    runner.checks.require_lens()
    ids = runner.encoder.document("\n\n".join(as_texts(text, "calibration")))
    every = [
        Item(tuple(ids[i : i + length]), length, tuple(range(length)))
        for i in range(0, len(ids) - length + 1, length)
    ]
    if len(every) < 2:
        raise ValueError(f"The text has {len(ids)} tokens: too few for two windows of {length}.")
    cut = len(every) - max(1, len(every) // 10)
    plans = runner.plans([()], every[:1])
    width, layers = net.cfg.d_model, range(net.n_layers - 1)
    translators = [
        [
            torch.zeros(shape, device=net.device, requires_grad=True)
            for shape in ((width, width), (width,))
        ]
        for _ in layers
    ]
    optimiser = torch.optim.SGD(
        [part for own in translators for part in own],
        lr=learning_rate,
        momentum=0.9,
        nesterov=True,
        weight_decay=1e-3,
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    rng = np.random.default_rng(seed)

    def states(items: list[Item]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """The output's log-probabilities and each layer's residual, a few tokens at a time."""

        def read(state: Pass) -> Tensor:
            return torch.stack(
                [
                    state.per_read(state.states["post", i]).to(net.device)
                    for i in range(net.n_layers)
                ],
                1,
            )

        for _, readings in runner.run(items, plans, read, ["post"]):
            for rows in readings[0].split(ROWS):
                with torch.no_grad():
                    target = net.unembed(rows[:, -1]).log_softmax(-1)
                yield target, list(rows.unbind(1))

    with runner.progress(steps, "tuned lens") as bar:
        runner.silent = True
        for _ in range(steps):
            chosen = [
                every[index] for index in rng.integers(cut, size=max(1, tokens_per_step // length))
            ]
            optimiser.zero_grad()
            for target, resids in states(chosen):
                wanted = target.exp()
                for resid, own in zip(resids, translators, strict=False):
                    with torch.enable_grad():
                        logits = net.unembed(_translate(resid, *own))
                    # The gradient of the KL with respect to the logits is lens − output.
                    logits.backward(
                        logits.detach().softmax(-1).sub_(wanted).div_(len(chosen) * length),
                        inputs=own,
                    )
            for own in translators:
                torch.nn.utils.clip_grad_norm_(own, 1.0, error_if_nonfinite=True)
            optimiser.step()
            schedule.step()
            bar.update()

    unseen = every[cut:][:: max(1, (len(every) - cut) * length // 2048)]
    totals = torch.zeros(len(layers), 2)
    with torch.no_grad():
        for target, resids in states(unseen):
            for layer in layers:
                for column, resid in enumerate(
                    (resids[layer], _translate(resids[layer], *translators[layer]))
                ):
                    totals[layer, column] += float(
                        divergence(target, net.unembed(resid).log_softmax(-1)).sum()
                    )
    held_out = pd.DataFrame(
        (totals / (len(unseen) * length)).numpy(), columns=["logit_lens", "tuned_lens"]
    ).reset_index(names="layer")
    weight, bias = (torch.stack(parts).detach().cpu() for parts in zip(*translators, strict=True))
    return TunedLens(weight, bias, identity.signature(net), held_out)


def _translate(
    resid: Float[Tensor, "row d_model"], weight: Tensor, bias: Tensor
) -> Float[Tensor, "row d_model"]:
    return resid.float() + torch.nn.functional.linear(resid.float(), weight, bias)
