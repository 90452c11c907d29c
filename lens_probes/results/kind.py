"""The record that describes one kind of result. Each file in `kinds/` defines one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pandas as pd
import plotly.graph_objects as go

from lens_probes.results.metrics import Metric


class Measured(Protocol):
    """What a kind may read of a `Result`."""

    @property
    def kind(self) -> str: ...

    @property
    def rows(self) -> pd.DataFrame: ...

    @property
    def meta(self) -> Mapping[str, Any]: ...

    @property
    def tables(self) -> Mapping[str, pd.DataFrame]: ...


@dataclass(frozen=True)
class Plot:
    """A request for one figure.

    Attributes:
        view: The figure's name: a metric, or another of the kind's views.
        metric: The title and unit that go with that name.
        by: The column to make panels of, if the user named one.
        cluster: What the user asked the intervals to be clustered by.
    """

    result: Measured
    summary: pd.DataFrame
    view: str
    metric: Metric
    by: str | None
    cluster: str | None = None

    def table(self) -> pd.DataFrame:
        """The summary's rows for this view's metric, in the figure's unit."""
        return self.metric.select(self.summary)


Summarise = Callable[[Measured, list[str], Sequence[Metric]], pd.DataFrame]


@dataclass(frozen=True, kw_only=True)
class Kind:
    """All that the package knows about one kind of result.

    Attributes:
        groups: The columns by which the summary groups the rows. A combined result adds `model`.
        optional_groups: Further such columns, which only some results of this kind have.
        metrics: What the summary may hold.
        summarise: Makes the summary from the result, the groups and the metrics. `summary.paired`
            and `summary.levels` suit most kinds.
        draw: Makes one figure. `charts.by_layer` and `charts.by_task` suit most kinds.
        views: Names the figures that a report shows, the default first. If it is not given, the
            report shows the first metric.
        more_views: From the summary, further figures that `plot` can draw.
        html: A view of the kind's own, as self-contained HTML. Unless it is empty, a notebook shows
            it in place of the summary, and a report in place of the figures.
        aliases: Other names that `plot` accepts for a view.
        headline: Picks the rows to read first, from the result and its summary.
        headline_rows: How many of them a report shows.
        caption: A sentence on how to read the figures.
        findings: Says in words what the summary shows.
        doubts: Warns of what the summary cannot give.
        needs_meta: The keys of `meta` that this kind reads. A stored result must have them.
        needs_tables: The same for `tables`.
    """

    groups: tuple[str, ...]
    optional_groups: tuple[str, ...] = ()
    metrics: tuple[Metric, ...] = ()
    summarise: Summarise
    draw: Callable[[Plot], go.Figure]
    views: Callable[[Measured], list[str]] | None = None
    more_views: Callable[[pd.DataFrame], list[str]] = lambda summary: []
    html: Callable[[Measured], str] = lambda result: ""
    aliases: Mapping[str, str] = field(default_factory=dict)
    headline: Callable[[Measured, pd.DataFrame], pd.DataFrame] = lambda result, summary: summary
    headline_rows: int = 48
    caption: str = ""
    findings: Callable[[Measured, pd.DataFrame], list[str]] = lambda result, summary: []
    doubts: Callable[[Measured, pd.DataFrame], list[str]] = lambda result, summary: []
    needs_meta: tuple[str, ...] = ()
    needs_tables: tuple[str, ...] = ()
