"""Names for the weight matrices inside a block."""

from __future__ import annotations

from dataclasses import dataclass

ATTENTION_ROLES = ("q", "k", "v", "o")
MLP_ROLES = ("gate", "in", "out")

Slot = tuple[int, str]  # A layer and a role, such as (3, "q").


@dataclass(frozen=True)
class Matrix:
    """One matrix of the checkpoint. It has several roles where the checkpoint fuses them."""

    layer: int
    roles: tuple[str, ...]

    @property
    def part(self) -> str:
        return "attn" if self.roles[0] in ATTENTION_ROLES else "mlp"

    @property
    def name(self) -> str:
        """Such as `attn.qkv`, `attn.o` or `mlp.gate_in`."""
        separator = "" if self.part == "attn" else "_"
        return f"{self.part}.{separator.join(self.roles)}"

    @property
    def slots(self) -> list[Slot]:
        return [(self.layer, role) for role in self.roles]

    @property
    def input_role(self) -> str:
        """The role that stands for this matrix's input: q, k and v all read the same one."""
        return {"k": "q", "v": "q", "gate": "in"}.get(self.roles[0], self.roles[0])


@dataclass(frozen=True)
class OtherMatrix:
    """A matrix that has none of the roles above, such as an expert's. It cannot be pruned."""

    layer: int
    part: str
    name: str
    size: int
