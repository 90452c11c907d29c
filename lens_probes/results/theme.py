"""One look for every figure: colours, panels, lines and bands."""

from __future__ import annotations

import html
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

# Okabe and Ito's colours, then some of Paul Tol's: both sets are safe for colour-blind readers.
BLUE, ORANGE, GREEN, PINK, SKY, RED = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
)
BLACK, GREY = "#000000", "#888888"
PALETTE = (BLUE, RED, PINK, SKY, "#332288", "#999933", "#882255", ORANGE, GREEN, "#44AA99")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_FIXED = {
    "clean": BLACK,
    "random": GREY,
    "shuffled labels": GREY,
    "probe": BLUE,
    "found": BLUE,
    "wanda": ORANGE,
    "sparsegpt": GREEN,
    "magnitude": "#882255",
    "popqa": BLUE,
    "trivia_qa": ORANGE,
    "hotpot_qa": GREEN,
    "nq_open": PINK,
    "right": BLUE,
    "hallucinated": RED,
    "Q-anchored": BLUE,
    "A-anchored": ORANGE,
    "knockout": BLUE,
    "under knockout": RED,
    "retrained under knockout": GREEN,
    "mean_shift": BLACK,
    "patching": RED,
    "random_patching": PINK,
    "answer_only": GREEN,
}


def text(value: Any) -> str:
    """A label that Plotly and MathJax show as it is."""
    return html.escape(str(value), quote=False).replace("$", "&#36;").replace("\n", "↵")


def colours(names: Iterable[Any]) -> dict[Any, str]:
    """A name keeps its colour from figure to figure, unless another in this one has taken it."""
    distinct = sorted(set(names), key=str)
    chosen = {name: _FIXED[name] for name in distinct if name in _FIXED}
    for name in distinct:
        if name in _FIXED:
            continue
        # A name's first choice is one of the first seven colours, and depends on its text alone.
        first = zlib.crc32(str(name).encode()) % 7
        choices = PALETTE[first:] + PALETTE[:first]
        unused = [colour for colour in choices if colour not in chosen.values()]
        chosen[name] = (unused or choices)[0]
    return chosen


class Canvas:
    """A figure of panels with shared axis titles and one legend."""

    def __init__(
        self,
        titles: Sequence[Any],
        x: str,
        y: str,
        *,
        columns: int = 2,
        height: int = 380,
        share_y: bool = True,
    ) -> None:
        self.columns = min(columns, len(titles))
        rows = math.ceil(len(titles) / self.columns)
        self.figure = make_subplots(
            rows,
            self.columns,
            subplot_titles=[text(title) for title in titles],
            shared_yaxes="all" if share_y else False,
            horizontal_spacing=0.04 if share_y else 0.11,
            vertical_spacing=0.26 / rows,
        )
        self.figure.update_layout(
            template="simple_white",
            font={"family": "Helvetica, Arial, sans-serif", "size": 13},
            height=60 + height * rows,
            margin={"l": 70, "r": 20, "t": 40, "b": 55},
            legend={"itemwidth": 45, "tracegroupgap": 0},
        )
        self.figure.update_xaxes(title_text=text(x))
        self.figure.update_yaxes(showgrid=True, gridcolor="#eeeeee")
        self.figure.update_yaxes(title_text=text(y), col=1)
        self._legend_names: set[str] = set()

    def at(self, panel: int) -> dict[str, int]:
        """A panel's place, as Plotly's `row` and `col` arguments."""
        return {"row": panel // self.columns + 1, "col": panel % self.columns + 1}

    def add(self, panel: int, trace: Any, name: str | None = None) -> None:
        """A name appears in the legend once, however many panels have it."""
        if name is not None:
            trace.update(
                name=text(name), legendgroup=text(name), showlegend=name not in self._legend_names
            )
            self._legend_names.add(name)
        self.figure.add_trace(trace, **self.at(panel))

    def band(
        self,
        panel: int,
        x: Any,
        low: Any,
        high: Any,
        colour: str,
        name: str,
        *,
        in_legend: bool = False,
    ) -> None:
        """Shade between two curves, leaving a gap wherever either is missing."""
        points = pd.DataFrame({"x": list(x), "low": list(low), "high": list(high)}, dtype=float)
        outline_x: list[Any] = []
        outline_y: list[Any] = []
        gaps_so_far = points.isna().any(axis=1).cumsum()
        for _, run in points.dropna().groupby(gaps_so_far):
            if len(run) == 1 and len(points) > 1:  # A lone point's band would have no width.
                half = points["x"].diff().min() / 5
                run = pd.concat([run.assign(x=run["x"] + side) for side in (-half, half)])
            outline_x += [*run["x"], *run["x"][::-1], None]
            outline_y += [*run["high"], *run["low"][::-1], None]
        fill = "rgba({}, {}, {}, {})".format(*hex_to_rgb(colour), 0.25 if in_legend else 0.12)
        trace = go.Scatter(
            x=outline_x,
            y=outline_y,
            mode="lines",
            fill="toself",
            fillcolor=fill,
            line_width=0,
            hoverinfo="skip",
            showlegend=False,
            legendgroup=text(name),
        )
        self.add(panel, trace, name if in_legend else None)

    def curve(
        self,
        panel: int,
        table: pd.DataFrame,
        x: str,
        name: str,
        colour: str,
        dash: str = "solid",
        *,
        bars: bool = False,
        markers: bool = True,
    ) -> None:
        """The `value` column with its interval, as a band or as error bars, and `n` on hover."""
        trace = go.Scatter(
            x=table[x].tolist(),
            y=table["value"].tolist(),
            customdata=table[["low", "high", "n"]].to_numpy().tolist(),
            mode="lines+markers" if markers else "lines",
            line={"color": colour, "dash": dash, "width": 2},
            marker_size=5,
            hovertemplate=(
                "%{x}: %{y:.3g} (%{customdata[0]:.3g} to %{customdata[1]:.3g}), n = "
                "%{customdata[2]}"
            ),
        )
        if bars:
            trace.error_y = error_bars(table)
        else:
            self.band(panel, table[x], table["low"], table["high"], colour, name)
        self.add(panel, trace, name)

    def level(
        self,
        panel: int,
        y: float,
        span: Sequence[float],
        name: str,
        dash: str = "dot",
        colour: str = GREY,
    ) -> None:
        """A horizontal line at `y`, between the two ends in `span`."""
        trace = go.Scatter(
            x=list(span), y=[y, y], mode="lines", line={"color": colour, "dash": dash, "width": 1.5}
        )
        self.add(panel, trace, name)


def error_bars(table: pd.DataFrame) -> dict[str, Any]:
    above, below = table["high"] - table["value"], table["value"] - table["low"]
    return {"array": above.tolist(), "arrayminus": below.tolist(), "thickness": 1, "width": 3}


def panels(table: pd.DataFrame, by: Sequence[str]) -> list[tuple[str, pd.DataFrame]]:
    """A title and the rows for each panel."""
    if not by:
        return [("", table)]
    grouped = table.groupby(list(by), sort=False, dropna=False)
    return [(", ".join(map(str, key)), rows) for key, rows in grouped]


def varying(table: pd.DataFrame, columns: Iterable[str | None]) -> list[str]:
    """Those of the columns that take more than one value."""
    return [
        column
        for column in dict.fromkeys(columns)
        if column is not None and column in table and table[column].nunique(dropna=False) > 1
    ]


def panel_columns(table: pd.DataFrame, by: Sequence[str | None]) -> list[str]:
    """The first of `by` is the user's choice, and always makes panels. The others do if they vary."""
    chosen = [column for column in by[:1] if column is not None]
    return list(dict.fromkeys(chosen + varying(table, by)))
