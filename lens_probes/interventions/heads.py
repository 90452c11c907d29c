"""Head ablations: scale a head, or replace it by a mean or by its value on another prompt."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from lens_probes.arguments import at_least, one_of
from lens_probes.data.example import Task
from lens_probes.data.tasks import as_task
from lens_probes.engine.plan import Edit, Frame, Intervention, Plan
from lens_probes.engine.runner import Runner
from lens_probes.head import Head, Heads, as_heads
from lens_probes.interventions.positions import Positions, Where
from lens_probes.interventions.reference import Reference

Site = Literal["z", "q"]


def scale_heads(
    heads: Heads, factor: float = 0.0, *, site: Site = "z", positions: Positions = None
) -> HeadEdit:
    """Multiply heads by a factor: 0 silences them, 1 changes nothing.

    At `site="z"` this is Zhou et al.'s Scaling Contribution, and factor 0 equals zeroing the
    heads' columns of the output projection. At `site="q"` it is their Undifferentiated Attention:
    with factor 0 a head attends evenly to all it can see (an ALiBi bias stays). Where a model
    normalises its queries, which would undo the scaling, it is applied after that norm.

    Args:
        heads: One head or several, as `(9, 6)`, `"9.6"` or `"L9H6"`.
        positions: A span's name, `"last"`, `"answer"`, indices into the prompt (BOS included), or
            a list of those. None means every token, generated ones too.
    """
    if isinstance(factor, bool) or not isinstance(factor, Real) or not math.isfinite(factor):
        raise ValueError(f"factor={factor!r} must be a finite number.")
    return HeadEdit("scale", as_heads(heads), site, Where.of(positions), factor=float(factor))


def mean_heads(
    heads: Heads,
    *,
    reference: Any,
    per_position: bool = False,
    site: Site = "z",
    positions: Positions = None,
) -> HeadEdit:
    """Replace heads by their mean over reference prompts on the clean model (Wang et al.).

    This removes what is particular to a prompt and keeps the head's usual output, so the rest of
    the model stays closer to what it knows than under zeroing.

    Args:
        reference: Examples, or the name or path of a task.
        per_position: Average each position apart, over the reference prompts of the same length
            (and `meta["template"]`, where they share it). Otherwise all tokens are pooled, BOS
            included. Tokens after the prompt always take the pooled mean.
    """
    kind: Any = "position_mean" if per_position else "mean"
    return HeadEdit(kind, as_heads(heads), site, Where.of(positions), reference=as_task(reference))


def layer_mean_heads(heads: Heads, *, site: Site = "z", positions: Positions = None) -> HeadEdit:
    """Replace heads by the mean over all heads of their layer, at the same token (Zhou et al.).

    The mean is taken before any head is replaced, so the order of `heads` does not matter.
    """
    return HeadEdit("layer_mean", as_heads(heads), site, Where.of(positions))


def resample_heads(
    heads: Heads, *, reference: Any, site: Site = "z", positions: Positions = None, seed: int = 0
) -> HeadEdit:
    """Replace heads by their values on another prompt, drawn from `reference` for each example.

    The donor is never the example itself, and has its length and template where the reference
    allows. Tokens after the prompt take the reference's mean.
    """
    at_least(0, seed=seed)
    return HeadEdit(
        "resample",
        as_heads(heads),
        site,
        Where.of(positions),
        reference=as_task(reference),
        seed=seed,
    )


@dataclass(frozen=True, repr=False)
class HeadEdit(Intervention):
    kind: Literal["scale", "layer_mean", "mean", "position_mean", "resample"]
    heads: tuple[Head, ...]
    site: Site
    where: Where
    factor: float = 0.0
    reference: Task | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        one_of("site", self.site, ("z", "q"))

    def __repr__(self) -> str:
        options = {
            "scale": f"{self.factor}, ",
            "position_mean": "per_position=True, ",
            "resample": f"seed={self.seed}, ",
        }.get(self.kind, "")
        if self.reference is not None:
            options += f"reference=<{self.reference.name} {self.reference.fingerprint}>, "
        name = self.kind.removeprefix("position_")
        return (
            f"{name}_heads({[str(h) for h in self.heads]}, {options}site={self.site!r}, "
            f"positions={self.where})"
        )

    @property
    def needs_examples(self) -> bool:
        return self.where.needs_examples or self.kind in ("position_mean", "resample")

    def plan(self, runner: Runner) -> Plan:
        runner.net.check_heads(self.heads)
        site = self._hook_site(runner)
        reference = None
        if self.reference is not None and self.kind != "scale" and self.kind != "layer_mean":
            reference = Reference.of(runner, self.reference, self.site, self.kind, self.seed)
        markers: list[Any] = [self.where] if self.where.parts is not None else []
        if self.kind in ("position_mean", "resample"):
            markers.append(reference)
        edits = []
        for layer in sorted({head.layer for head in self.heads}):
            heads = sorted(head.head for head in self.heads if head.layer == layer)
            key = (self.kind, tuple(heads), self.where, self.factor, reference)
            change = partial(self._change, heads, layer, reference)
            edits.append(Edit(layer, site, key, change, tuple(markers)))
        return Plan(tuple(edits), checks=tuple(marker.check for marker in markers))

    def _hook_site(self, runner: Runner) -> str:
        site, norm = str(self.site), runner.net.query_norm
        if site == "q" and norm and self.kind == "scale":
            site = "rotated_q"
        elif site == "q" and norm == "layer":
            raise ValueError(
                f"{runner.net.name} normalises the queries of all heads together, so replacing one "
                "would change the others. Use site='z', or scale_heads."
            )
        if not runner.checks.writes(site):
            raise ValueError(
                f"An edit at site={self.site!r} does not take effect on {runner.net.name}."
            )
        return site

    def _change(
        self,
        heads: list[int],
        layer: int,
        reference: Reference | None,
        values: Float[Tensor, "batch pos head d_head"],
        frame: Frame,
    ) -> Float[Tensor, "batch pos head d_head"]:
        old, width = values[:, :, heads], values.shape[1]
        if reference is not None:
            rows = 1 if self.kind == "mean" else frame.codes(reference, width)
            new = reference.table[layer][:, heads][rows].to(values)
        elif self.kind == "layer_mean":
            new = values.float().mean(2, keepdim=True).to(values.dtype)
        else:
            new = old * self.factor
        if self.where.parts is not None:
            chosen = frame.codes(self.where, width).to(values.device) > 0
            new = torch.where(chosen[:, :, None, None], new, old)
        edited = values.clone()
        edited[:, :, heads] = new
        return edited
