"""Prune a model's blocks, one after another."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, Literal, Unpack

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lens_probes.arguments import at_least, one_of
from lens_probes.engine.memory import reusing_memory
from lens_probes.engine.runner import Runner, RunOptions
from lens_probes.interventions.pruning import pruners
from lens_probes.interventions.pruning.calibration import Stream, windows
from lens_probes.interventions.pruning.pruners import METHODS, Method, Sparsity, as_sparsity
from lens_probes.interventions.pruning.weights import Weights
from lens_probes.jobs.pieces import cache_key
from lens_probes.jobs.store import Store, digest
from lens_probes.models import weights
from lens_probes.models.network import Model, Network
from lens_probes.models.weights import Matrix, Slot


def prune(
    model: Model,
    method: Method,
    *,
    calibration: Any = None,
    sparsity: float | str | Mapping[int | str, float | str] = 0.5,
    layers: Iterable[int] | None = None,
    only: Literal["attn", "mlp"] | None = None,
    samples: int = 128,
    length: int | None = None,
    damping: float = 0.01,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Weights:
    """Prune the matrices inside the blocks, and return them as an intervention.

    The model is unchanged. Each block is calibrated on the output of the already pruned blocks
    before it. The unit is the checkpoint's own matrix, so a fused QKV is pruned as one.
    Embeddings, norms and biases are left alone. `.table` has each matrix's measured sparsity.

    Args:
        calibration: `"c4"` (the authors' choice, and the default), `"wikitext2"`, a file, a list
            of texts, or token ids as `[sample, pos]`. Magnitude pruning needs none.
        sparsity: A fraction, or `"2:4"` for two zeros in every four inputs. A mapping sets it per
            layer (`3`) or matrix (`"mlp.out"`, `"3.attn.*"`): the last match counts, and what no
            key matches stays dense.
        layers: Prune only these.
        only: Prune only the attention or only the MLP matrices.
        samples: Windows to take from the text.
        length: Tokens in each: the model's context, up to 2,048, unless given.
        damping: SparseGPT's addition to the Hessian's diagonal, as a share of its mean.
    """
    one_of("method", method, METHODS)
    one_of("only", only, (None, "attn", "mlp"))
    at_least(1, samples=samples, length=length)
    if not 0 <= damping <= 100:
        raise ValueError(f"damping={damping} must lie between 0 and 100.")
    if method == "magnitude":
        options["bos"] = False
    runner = Runner(model, "hugging_face", **options)
    weights.require_unprocessed(runner.net)
    targets = _targets(runner.net, sparsity, None if layers is None else list(layers), only)
    settings: dict[str, Any] = {"method": method, "sparsity": sparsity}
    settings |= (
        {"layers": sorted({m.layer for m in targets}), "only": only}
        if layers is not None or only
        else {}
    )
    tokens = None
    if method != "magnitude":
        source = "c4" if calibration is None else calibration
        tokens = windows(runner, source, samples, length, seed)
        named = f"{source} " if isinstance(source, str) else ""
        settings |= {
            "calibration": f"{named}{len(tokens)}×{tokens.shape[1]} tokens {digest(tokens)[:16]}",
            "bos": runner.bos,
            "seed": seed,
        }
    settings |= {"damping": damping} if method == "sparsegpt" else {}
    with runner.net.evaluating(), _full_precision(), reusing_memory():
        matrices, notes = _prune_blocks(runner, method, targets, tokens, damping)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return Weights.of(runner.net, matrices, settings, tuple(notes))


def _targets(
    net: Network, sparsity: Any, layers: list[int] | None, only: str | None
) -> dict[Matrix, Sparsity]:
    net.check_layers(layers or ())
    every = [matrix for layer in range(net.n_layers) for matrix in weights.matrices(net, layer)]
    chosen = [m for m in every if (layers is None or m.layer in layers) and only in (None, m.part)]
    if only != "attn" and weights.mixtures(net):
        raise ValueError(f"The experts of {net.name}'s MLPs cannot be pruned. Pass only='attn'.")
    targets: dict[Matrix, Sparsity] = {}
    for key, value in sparsity.items() if isinstance(sparsity, Mapping) else [("*", sparsity)]:
        level = as_sparsity(value)
        matched = [
            matrix
            for matrix in chosen
            if any(
                fnmatchcase(name, str(key))
                for name in (
                    str(matrix.layer),
                    matrix.part,
                    matrix.name,
                    f"{matrix.layer}.{matrix.name}",
                )
            )
        ]
        if not matched:
            names = ", ".join(dict.fromkeys(matrix.name for matrix in every))
            raise ValueError(
                f"No matrix matches {key!r} with layers={layers} and only={only!r}. "
                f"This model has layers 0-{net.n_layers - 1}, each with {names}."
            )
        targets |= dict.fromkeys(matched, level)
    if not targets:
        raise ValueError("sparsity={} names no matrix.")
    for matrix, level in targets.items():
        width = weights.read(net, (matrix.layer, matrix.roles[0])).shape[1]
        if isinstance(level, tuple) and width % level[1]:
            raise ValueError(
                f"{matrix.name} has {width} inputs, which groups of {level[1]} do not divide."
            )
    return {matrix: targets[matrix] for matrix in every if targets.get(matrix)}


def _prune_blocks(
    runner: Runner,
    method: str,
    targets: Mapping[Matrix, Sparsity],
    tokens: Int[Tensor, "sample pos"] | None,
    damping: float,
) -> tuple[dict[Slot, Tensor], list[str]]:
    net = runner.net
    key = cache_key(runner, "prune", method, list(targets.items()), tokens, damping)
    store = None if key is None else Store(runner.cache or "")
    stream, reached = None, 0
    pruned: dict[Slot, Tensor] = {}
    notes: list[str] = []
    layers = sorted({matrix.layer for matrix in targets})
    with runner.progress(len(layers), method) as bar:
        for layer in layers:
            saved = store and store.get(digest([key, layer]))
            if saved:
                own_notes = saved.pop("notes").tobytes().decode().splitlines()
                block = {
                    role: torch.tensor(values).view(net.dtype) for role, values in saved.items()
                }
            else:
                if tokens is not None:
                    stream = stream or Stream(runner, tokens)
                    for earlier in range(reached, layer):
                        with weights.swapped(
                            net, {slot: w for slot, w in pruned.items() if slot[0] == earlier}
                        ):
                            stream.advance(earlier)
                    reached = layer
                own = {matrix: level for matrix, level in targets.items() if matrix.layer == layer}
                block, own_notes = _prune_block(net, method, own, stream, damping)
                if store:
                    raw = {
                        role: w.contiguous().view(torch.uint8).numpy() for role, w in block.items()
                    }
                    text = np.frombuffer("\n".join(own_notes).encode(), np.uint8)
                    store.put(digest([key, layer]), raw | {"notes": text})
            pruned |= {(layer, role): matrix for role, matrix in block.items()}
            notes += own_notes
            bar.update()
    return pruned, notes


def _prune_block(
    net: Network,
    method: str,
    targets: Mapping[Matrix, Sparsity],
    stream: Stream | None,
    damping: float,
) -> tuple[dict[str, Tensor], list[str]]:
    """One block's pruned matrices by role, and any remedies that they needed."""
    layer = next(iter(targets)).layer
    statistics = (
        {}
        if stream is None
        else stream.statistics(layer, {m.source for m in targets}, full=method == "sparsegpt")
    )
    curvatures: dict[str, pruners.Curvature] = {}
    block: dict[str, Tensor] = {}
    notes = []
    for matrix, level in targets.items():
        parts = [weights.read(net, (layer, role)) for role in matrix.roles]
        weight, name = torch.cat(parts), f"{matrix.name} of layer {layer}"
        if not _finite(weight) or (
            matrix.source in statistics and not _finite(statistics[matrix.source])
        ):
            raise FloatingPointError(
                f"The weights or inputs of {name} hold NaN or infinity. Nothing was pruned."
            )
        if method == "magnitude":
            weight = pruners.magnitude(weight, level)
        elif method == "wanda":
            weight = pruners.wanda(weight, statistics[matrix.source].sqrt(), level)
        else:
            if matrix.source not in curvatures:
                curvatures = {
                    matrix.source: pruners.Curvature.of(statistics.pop(matrix.source), damping)
                }
            curvature = curvatures[matrix.source]
            weight = pruners.sparsegpt(weight, curvature, level)
            if curvature.damping != damping:
                notes.append(
                    f"The damping of {name} was raised to {curvature.damping:g} to invert its "
                    "Hessian."
                )
            if dead := int(curvature.dead.sum()):
                notes.append(
                    f"{dead} inputs of {name} were always zero in the calibration, so their "
                    "weights were removed."
                )
            if not _finite(weight):
                raise FloatingPointError(
                    f"SparseGPT overflowed in {name}. Use more text, more damping or float32."
                )
        block |= dict(
            zip(matrix.roles, weight.cpu().split([len(part) for part in parts]), strict=True)
        )
    return block, notes


def _finite(values: Tensor) -> bool:
    return bool(torch.stack(values.aminmax()).isfinite().all())


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 is too coarse for a Hessian."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
