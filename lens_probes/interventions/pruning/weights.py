"""Other weights for a model's blocks, as an intervention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from lens_probes.engine.plan import Intervention, Plan
from lens_probes.engine.runner import Runner
from lens_probes.models import identity, weights
from lens_probes.models.checkpoints import write_checkpoint
from lens_probes.models.network import Model, Network


@dataclass(frozen=True, repr=False)
class Weights(Intervention):
    """Replacement matrices, from `prune` or `load_weights`. They wait on the CPU until they are used.

    Attributes:
        table: One row per matrix of the checkpoint: `layer, matrix, size`, the measured
            `sparsity`, and the share of its weights that `changed`.
        settings: How they were made.
        notes: Any remedies that a poor calibration called for.
    """

    matrices: Mapping[weights.Slot, Float[Tensor, "out in"]]
    made_with: dict[str, Any]
    table: pd.DataFrame = field(compare=False)
    settings: dict[str, Any] = field(compare=False)
    notes: tuple[str, ...] = field(compare=False)
    _model: Model = field(compare=False)

    @classmethod
    def of(
        cls,
        net: Network,
        matrices: Mapping[weights.Slot, Tensor],
        settings: dict[str, Any],
        notes: tuple[str, ...] = (),
    ) -> Weights:
        rows = []
        for matrix in (
            matrix for layer in range(net.n_layers) for matrix in weights.matrices(net, layer)
        ):
            size = kept = changed = 0
            for role in matrix.roles:
                old = weights.read(net, (matrix.layer, role)).cpu()
                new = matrices.get((matrix.layer, role), old)
                size += old.numel()
                kept += int(new.count_nonzero())
                changed += int((new != old).count_nonzero())
            rows.append((matrix.layer, matrix.name, size, 1 - kept / size, changed / size))
        table = pd.DataFrame(rows, columns=["layer", "matrix", "size", "sparsity", "changed"])
        return cls(matrices, identity.signature(net), table, settings, notes, net.model)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"Weights({settings}; {self.sparsity:.1%} zeros)"

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}  # A worker has its own.

    @property
    def sparsity(self) -> float:
        """The measured share of zeros in all matrices of the blocks."""
        return float((self.table["sparsity"] * self.table["size"]).sum() / self.table["size"].sum())

    def plan(self, runner: Runner) -> Plan:
        identity.require_same(runner.net, self.made_with, "These weights")
        return Plan(weights=self.matrices)

    def save_pretrained(self, folder: str | Path) -> Path:
        """Write an ordinary Hugging Face checkpoint, with its tokenizer.

        The zeros are stored and multiplied like any other number: they save no time or memory.
        """
        return write_checkpoint(Network(self._model), self.matrices, Path(folder))
