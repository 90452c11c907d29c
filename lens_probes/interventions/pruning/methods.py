"""Each pruning method as two callables: what it learns from a matrix's inputs, and how it prunes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jaxtyping import Float
from torch import Tensor

from lens_probes.arguments import one_of
from lens_probes.interventions.pruning import pruners
from lens_probes.interventions.pruning.pruners import Curvature, Sparsity, as_sparsity
from lens_probes.public import public

Method = Literal["wanda", "sparsegpt", "magnitude"]
# From the total so far (None at first), a batch of inputs and the number of samples, the new total.
Accumulate = Callable[[Tensor | None, Float[Tensor, "token in"], int], Tensor]


class Pruner(NamedTuple):
    """A pruning method.

    Attributes:
        prune: From a matrix, what `prepare` made, and a sparsity, to the pruned matrix.
        accumulate: Sums a statistic of the matrix's inputs. None if no calibration is needed.
        prepare: From that sum and the damping, to what `prune` needs. It runs once for all
            matrices that have the same input.
        remedies: From what `prepare` made, the damping asked for and the matrix's name, to notes
            on anything that a poor calibration called for.
    """

    prune: Callable[[Float[Tensor, "out in"], Any, Sparsity], Float[Tensor, "out in"]]
    accumulate: Accumulate | None = None
    prepare: Callable[[Any, float], Any] = lambda total, damping: None
    remedies: Callable[[Any, float, str], list[str]] = lambda prepared, damping, name: []


def _add_squares(total: Tensor | None, inputs: Tensor, n_samples: int) -> Tensor:
    """Σx², for each input."""
    squares = inputs.square().sum(0)
    return squares if total is None else total + squares


def _add_to_hessian(total: Tensor | None, inputs: Tensor, n_samples: int) -> Tensor:
    """The upper triangle of (2/N)·Σxxᵀ."""
    if total is None:
        total = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
    pruners.add_outer_products(total, inputs, 2 / n_samples)
    return total


def _sparsegpt_remedies(curvature: Curvature, damping: float, name: str) -> list[str]:
    notes = []
    if curvature.damping != damping:
        notes.append(
            f"The damping of {name} was raised to {curvature.damping:g} to invert its Hessian."
        )
    if n_dead := int(curvature.dead.sum()):
        notes.append(
            f"{n_dead} inputs of {name} were always zero in the calibration, so their weights "
            "were removed."
        )
    return notes


PRUNERS: dict[Method, Pruner] = {
    "wanda": Pruner(pruners.wanda, _add_squares, lambda squares, damping: squares.sqrt()),
    "sparsegpt": Pruner(pruners.sparsegpt, _add_to_hessian, Curvature.of, _sparsegpt_remedies),
    "magnitude": Pruner(lambda weight, _, sparsity: pruners.magnitude(weight, sparsity)),
}
METHODS = tuple(PRUNERS)
DAMPING = 0.01


def as_methods(given: Any) -> list[Method]:
    """One method or several, without repeats."""
    methods: list[Any] = [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))
    for method in methods:
        one_of("method", method, METHODS)
    return methods


@public
def prune_matrix(
    weight: Float[Tensor, "out in"],
    inputs: Float[Tensor, "token in"],
    method: Method,
    *,
    sparsity: float | str = 0.5,
) -> Float[Tensor, "out in"]:
    """Prune one matrix, given a sample of its inputs: the step that `prune` repeats for a model.

    Wanda keeps a small weight whose input is large, where magnitude pruning drops it:

    >>> import torch
    >>> weight, inputs = torch.tensor([[1.0, 2.0]]), torch.tensor([[10.0, 1.0]])
    >>> lp.prune_matrix(weight, inputs, "wanda")
    tensor([[1., 0.]])
    """
    one_of("method", method, METHODS)
    level, weight, inputs = as_sparsity(sparsity), weight.detach(), inputs.detach().float()
    if weight.ndim != 2 or inputs.ndim != 2 or weight.shape[1] != inputs.shape[1]:
        raise ValueError(
            f"Expected [out, in] and [token, in], not {list(weight.shape)} and {list(inputs.shape)}."
        )
    if not (weight.isfinite().all() and inputs.isfinite().all()):
        raise ValueError("The weight or the inputs hold NaN or infinity.")
    if level == 0:
        return weight.clone()
    pruner = PRUNERS[method]
    # With N = 2 the Hessian is Σxxᵀ itself.
    total = pruner.accumulate and pruner.accumulate(None, inputs, 2)
    return pruner.prune(weight, pruner.prepare(total, DAMPING), level)
