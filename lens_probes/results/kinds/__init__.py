"""One file for each kind of result. The file's name is the kind's, and it defines `KIND`."""

from __future__ import annotations

import importlib
import pkgutil

import pandas as pd

from lens_probes.results.clusters import ClusterBy, clustered
from lens_probes.results.kind import Kind, Measured
from lens_probes.results.summary import DELTA, LEVEL, SHARE


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def named(name: str) -> Kind:
    if name not in names():
        raise ValueError(
            f"There is an unknown kind of result, {name!r}. This version knows "
            f"{', '.join(names())}. Upgrade lens_probes."
        )
    kind: Kind = importlib.import_module(f"{__name__}.{name}").KIND
    return kind


def summarise(result: Measured, cluster: ClusterBy = None) -> pd.DataFrame:
    kind = named(result.kind)
    present = result.rows.columns.intersection
    groups = [*present(["model"]), *kind.groups, *present(kind.optional_groups)]
    try:
        table = kind.summarise(clustered(result, cluster), groups, kind.metrics)
    except KeyError as error:
        raise ValueError(
            f"These are not the rows of a result of {result.kind}: a column is missing ({error})."
        ) from error
    columns = [*groups, "detector", *LEVEL, *DELTA, *SHARE]
    if "n_clusters" in table and (table["n_clusters"] < table["n"]).any():
        columns.append("n_clusters")
    return table.filter(columns)


def headline(result: Measured) -> pd.DataFrame:
    """The few rows of the summary to read first."""
    return named(result.kind).headline(clustered(result), summarise(result))


def findings(result: Measured) -> list[str]:
    """What the summary of one model's result shows, in words."""
    return named(result.kind).findings(clustered(result), summarise(result))


def doubts(result: Measured) -> list[str]:
    return named(result.kind).doubts(result, summarise(result))
