"""Do two sweeps or searches point to the same heads?"""

from __future__ import annotations

from typing import NamedTuple

import pandas as pd
from scipy import stats

from lens_probes.arguments import at_least
from lens_probes.head import Head
from lens_probes.public import public
from lens_probes.results.result import Result


class _Overlap(NamedTuple):
    top: int
    shared: int
    jaccard: float
    heads: list[str]
    expected: float
    p_value: float


@public
def head_overlap(first: Result, second: Result, *, top: int = 10) -> pd.DataFrame:
    """How many of the top heads two sweeps or searches share, for each size up to `top`.

    Columns: `top, shared, jaccard, heads`, the number `expected` by chance, and the hypergeometric
    `p_value`. Chance is a draw from all of the model's heads. Two models must have the same shape,
    and their heads correspond only if they have a common origin, such as a base model and its chat
    version.

    Args:
        first: A result of `sweep_heads` or `search_heads`, like `second`.
        top: The longest lists of heads to compare.

    >>> sweep = lp.sweep_heads(model, ["The capital of Peru is"])
    >>> lp.head_overlap(sweep, sweep, top=3)["shared"].tolist()
    [1, 2, 3]
    """
    at_least(1, top=top)
    population = _heads_in_the_model(first, second)
    ours, theirs = first.heads, second.heads
    sizes = range(1, min(top, len(ours), len(theirs)) + 1)
    overlaps = [_overlap(ours[:size], theirs[:size], population) for size in sizes]
    return pd.DataFrame(overlaps, columns=_Overlap._fields)


def _heads_in_the_model(first: Result, second: Result) -> int:
    models = [result.meta.get("runs", [result.meta])[0]["model"] for result in (first, second)]
    shapes = {(model["n_layers"], model["n_heads"]) for model in models}
    if len(shapes) > 1:
        raise ValueError(
            f"The models have different layers × heads, {sorted(shapes)}, so no head corresponds "
            "to another."
        )
    n_layers, n_heads = shapes.pop()
    return int(n_layers * n_heads)


def _overlap(ours: list[Head], theirs: list[Head], population: int) -> _Overlap:
    size, shared = len(ours), [str(head) for head in ours if head in theirs]
    return _Overlap(
        top=size,
        shared=len(shared),
        jaccard=len(shared) / (2 * size - len(shared)),
        heads=shared,
        expected=size**2 / population,
        p_value=stats.hypergeom.sf(len(shared) - 1, population, size, size),
    )
