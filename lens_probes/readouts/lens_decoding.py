"""What all uses of a lens share: the places to read, and the way from there to logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.engine.passes import Pass, Stage
from lens_probes.engine.plan import Plan
from lens_probes.engine.runner import Runner
from lens_probes.readouts.tuned_lens import TunedLens


def require_lens(runner: Runner, plans: Sequence[Plan]) -> None:
    runner.checks.require_lens()
    if runner.route(plans).own_head:
        raise ValueError(
            "The lens cannot see a hook after the last block. Hook the last block's "
            "hook_resid_post."
        )


def lens_stages(runner: Runner, site: str, lens: TunedLens | None) -> list[Stage]:
    if lens is not None:
        if not isinstance(lens, TunedLens):
            raise TypeError("lens must come from train_tuned_lens or load_tuned_lens.")
        if site != "post":
            raise ValueError(
                "A tuned lens has no translators between attention and MLP. Use site='post'."
            )
        lens.check(runner.net)
    if site != "post":
        runner.checks.require_mid()
    sites = ("mid", "post") if site == "both" else (site,)
    return [Stage(name, layer) for layer in range(runner.net.n_layers) for name in sites]


def decoder(
    this_pass: Pass, stages: Sequence[Stage], lens: TunedLens | None
) -> Callable[[slice | Tensor], Float[Tensor, "row vocab"]]:
    """Logits for any of the stages' rows laid end to end, which keeps the products large."""
    resids = [this_pass.states[stage] for stage in stages]
    if lens is not None:
        resids = [lens.translate(r, stage.layer) for r, stage in zip(resids, stages, strict=True)]
    joined = torch.cat([resid.to(resids[-1].device) for resid in resids])
    return lambda rows: this_pass.net.unembed(joined[rows])
