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
        delta: Whether the user asked for the paired difference. The summary's `value, low, high`
            then hold it already, and `metric` has the title to match.
        conditions: The names that the user chose, if any. The others are gone from the summary,
            the rows and the tables.
    """

    result: Measured
    summary: pd.DataFrame
    view: str
    metric: Metric
    by: str | None
    cluster: str | None = None
    delta: bool = False
    conditions: tuple[str, ...] = ()

    def table(self) -> pd.DataFrame:
        """The summary's rows for this view's metric, in the figure's unit."""
        return self.metric.select(self.summary)

    def series(self) -> pd.DataFrame:
        """Like `table`, but a figure of differences has the zero line in place of the clean run."""
        table = self.table()
        if self.delta and "condition" in table:
            return table[table["condition"] != "clean"].copy()
        return table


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
        series: The column that names the lines. `conditions=` takes its values, as well as those
            of the column `condition`.
        starts_at_clean: Whether the figures need the clean rows, whichever conditions are chosen.
        draws_own_delta: Whether `draw` itself sees to `Plot.delta`. It then gets the summary
            unchanged, and the clean run's rows.
        headline: Picks the rows to read first, from the result and its summary.
        headline_rows: How many of them a report shows.
        title: A figure's title in a report. "{metric}" stands for the name of its metric.
        caption: A sentence on how to read the figures.
        captions: A title and a caption for each view that needs its own, or for `"html"`.
        method: A sentence or two on what was done. The report adds the interventions.
        conclusion: The main finding as one plain sentence that can stand alone, from one model's
            result and its summary. By default the first finding, or the largest paired change.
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
    series: str = "condition"
    starts_at_clean: bool = False
    draws_own_delta: bool = False
    headline: Callable[[Measured, pd.DataFrame], pd.DataFrame] = lambda result, summary: summary
    headline_rows: int = 48
    title: str = "{metric}"
    caption: str = ""
    captions: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    method: str = ""
    conclusion: Callable[[Measured, pd.DataFrame], str] | None = None
    findings: Callable[[Measured, pd.DataFrame], list[str]] = lambda result, summary: []
    doubts: Callable[[Measured, pd.DataFrame], list[str]] = lambda result, summary: []
    needs_meta: tuple[str, ...] = ()
    needs_tables: tuple[str, ...] = ()
