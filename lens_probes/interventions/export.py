"""Interventions as Hugging Face checkpoints, and back."""

from __future__ import annotations

from pathlib import Path

from lens_probes.engine.runner import Runner
from lens_probes.interventions.conditions import InterventionLike, as_condition
from lens_probes.interventions.heads import HeadEdit
from lens_probes.interventions.pruning.weights import Weights
from lens_probes.models import weights
from lens_probes.models.checkpoints import read_checkpoint, write_checkpoint
from lens_probes.models.network import Model, Network


def save_pretrained(model: Model, intervention: InterventionLike, folder: str | Path) -> Path:
    """Write the intervened model as an ordinary Hugging Face checkpoint, with its tokenizer.

    This works for pruned weights, for heads scaled at `z` at all positions (their columns of the
    output projection are scaled), and for lists of those. The folder must be new or empty.
    """
    condition = as_condition(intervention)
    scaled = [part for part in condition if not isinstance(part, Weights)]
    runner = Runner(model)
    for part in scaled:
        if not (
            isinstance(part, HeadEdit)
            and (part.kind, part.site, part.where.parts) == ("scale", "z", None)
        ):
            raise ValueError(
                f"Weights cannot express {part}: only pruning, and scale_heads at 'z' at all "
                "positions."
            )
    net, (plan,) = runner.net, runner.plans([condition])
    matrices = dict(plan.weights)
    for part in scaled:
        assert isinstance(part, HeadEdit)
        for layer, head in part.heads:
            out = matrices.get((layer, "o"), weights.read(net, (layer, "o"))).cpu().clone()
            out[:, head * net.d_head : (head + 1) * net.d_head] *= part.factor
            matrices[layer, "o"] = out
    return write_checkpoint(net, matrices, Path(folder))


def load_weights(model: Model, folder: str | Path) -> Weights:
    """A checkpoint of the same model, pruned here or by any other program, as an intervention.

    A checkpoint that differs in anything but the blocks' matrices, beyond the rounding of the
    precision that it was saved in, is refused as another model's.
    """
    net = Network(model)
    return Weights.of(net, read_checkpoint(net, Path(folder)), {"folder": str(folder)})
