"""The settings of a pathway study. The command reads this for --help, so it loads no PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lens_probes.arguments import MAX_PERMUTATIONS, at_least, at_most, one_of

CONTROLS = ("random", "patching", "answer_only", "saliency")  # These run by default.
ALL_CONTROLS = (*CONTROLS, "random_patching")


@dataclass(frozen=True)
class Settings:
    """The arguments of `pathways` that every task shares."""

    site: str
    when: Literal["before_softmax", "after_softmax"]
    controls: tuple[str, ...]
    template: str | None
    abstain_template: str | None
    max_new_tokens: int
    c: float
    folds: int
    permutations: int
    seed: int
    balance: bool

    def __post_init__(self) -> None:
        for name in self.controls:
            one_of("controls", name, ALL_CONTROLS)
        at_least(1, max_new_tokens=self.max_new_tokens, permutations=self.permutations)
        at_most(MAX_PERMUTATIONS, permutations=self.permutations)
        at_least(3, folds=self.folds)
        if not self.c > 0:
            raise ValueError(f"c={self.c} must be above 0.")
