"""Which figures each kind of result has."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import plotly.graph_objects as go

from lens_probes.results import comparison_figure, pathway_figures, storage
from lens_probes.results.charts import curves, dots, head_map, scatter, select
from lens_probes.results.metrics import METRICS, metric
from lens_probes.results.summary import means
from lens_probes.results.theme import Canvas, colours, panels, text, varying

if TYPE_CHECKING:
    from lens_probes.results.result import Result


def views(result: Result) -> list[str]:
    """The figures that a report shows. The first is the default."""
    rows = result.rows
    if result.kind in ("sweep", "search"):
        return [result.meta["metric"]]
    if result.kind == "pathways":
        return pathway_figures.views(result)
    if result.kind == "lens":
        return [
            "accuracy",
            "prob",
            *["logit_diff"] * bool(rows["logit_diff"].notna().any()),
            *["delta_p"] * (rows["condition"].nunique() > 1),
        ]
    if result.kind == "generate":
        return ["accuracy"] * bool(rows["correct"].notna().any()) + ["idk_rate"]
    return {
        "tokens": ["prob"],
        "evaluate": ["acc"],
        "perplexity": ["perplexity"],
        "compare": ["acc"],
        "sparsity": ["acc"] + ["perplexity"] * ("perplexity" in result.tables),
        "inside": ["accuracy", "delta_p", "kl", "head_sparsity", "output_change", "importance"],
        "attribution": ["both", "direct_effect", "ablation_effect"],
        "knockout": ["relative_change"],
        "probes": ["auroc" if "label" in rows else "p_probe"],
    }[result.kind]


def draw(result: Result, name: str | None, by: str | None) -> go.Figure:
    summary = result.summary()
    present = list(summary["metric"].unique())
    aliases = {METRICS[own].column: own for own in reversed(present) if own in METRICS}
    aliases |= {"delta_p": "probe_delta_p"} if result.kind == "pathways" else {}
    allowed = list(dict.fromkeys(views(result) + present))
    name = allowed[0] if name is None else name if name in allowed else aliases.get(name, name)
    if name not in allowed:
        raise ValueError(f"This result cannot plot {name!r}. It can plot {', '.join(allowed)}.")
    columns = [
        column
        for column in ("model", "task", "condition", "site", "split", "group", "detector")
        if column in summary
    ]
    if by is not None and by not in columns:
        raise ValueError(f"by={by!r} is not a column to make panels of. Here those are {columns}.")
    return _FIGURES[result.kind](result, summary, name, by)


def save_figure(figure: go.Figure, path: str | Path, *, width: int = 900, scale: float = 2) -> Path:
    """Write a figure as SVG, PDF or PNG, by the file's ending. Needs the extra `kaleido`, and Chrome."""
    path = Path(path)
    if path.suffix.lower() not in (".svg", ".pdf", ".png"):
        raise ValueError(f"Cannot write {path.name}: the ending must be .svg, .pdf or .png.")
    try:
        import kaleido
    except ImportError as error:
        raise ImportError("Saving figures needs lens_probes's extra [kaleido].") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {
        "format": path.suffix[1:].lower(),
        "width": width,
        "height": figure.layout.height,
        "scale": scale,
    }
    image = kaleido.calc_fig_sync(figure, opts=options, kopts={"mathjax": False})
    storage.write_atomically(path, image)
    return path


def _layers(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    table = select(summary, name)
    title = "Centre of the blocked layers" if result.kind == "knockout" else "Layer"
    if "site" in table and table["site"].nunique() > 1:
        table["layer"] = table["layer"] - 0.5 * (table["site"] == "mid")
        title = "Layer (halves: after attention, before the MLP)"
    canvas = curves(
        table, "layer", (title, metric(name).title), colour="condition", by=[by, "model", "task"]
    )
    return canvas.figure.update_yaxes(type="log") if name == "rank" else canvas.figure


def _tokens(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    parts = list(panels(result.rows, varying(result.rows, ["model", "condition"])))
    height = 120 + 24 * result.rows["layer"].nunique()
    canvas = Canvas(
        [title for title, _ in parts],
        "Input token",
        "Layer",
        columns=1,
        height=height,
        share_y=False,
    )
    for panel, (_, part) in enumerate(parts):
        grid = part.pivot(index="layer", columns="position")
        trace = go.Heatmap(
            z=grid["prob"].to_numpy().tolist(),
            text=grid["top_token"].map(text).to_numpy().tolist(),
            texttemplate="%{text}",
            textfont_size=11 if grid["prob"].shape[1] <= 16 else None,
            coloraxis="coloraxis",
            hovertemplate="layer %{y}: %{text} (%{z:.2f})<extra></extra>",
        )
        canvas.add(panel, trace)
        labels = grid["token"].iloc[0].map(text).tolist()
        canvas.figure.update_xaxes(
            tickvals=list(range(len(labels))), ticktext=labels, **canvas.at(panel)
        )
    bar = {"title": {"text": "Probability of the top token", "side": "right"}}
    canvas.figure.update_yaxes(dtick=1, showgrid=False)
    return canvas.figure.update_layout(
        coloraxis={"colorscale": "Blues", "cmin": 0, "cmax": 1, "colorbar": bar}
    )


def _dots(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    return dots(select(summary, name), metric(name).title, by)


def _sweep(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    signed = name not in ("kl", "angle")
    return head_map(
        summary, "delta", metric(name).title + ", ablated − clean" * signed, signed=signed
    )


def _search(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    titles = ("Number of ablated heads", metric(name).title)
    return curves(
        select(summary, name), "n_heads", titles, colour="condition", dash="split", by=[by, "model"]
    ).figure


def _sparsity(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    table = select(summary, name)
    if by != "task" and "average" in set(table["task"]):
        table = table[table["task"] == "average"]
    dense, pruned = table[table["condition"] == "clean"], table[table["condition"] != "clean"]
    table = pd.concat(
        [*(dense.assign(method=method) for method in pruned["method"].unique()), pruned]
    )
    table["sparsity"] *= 100
    figure = curves(
        table,
        "sparsity",
        ("Sparsity (%)", metric(name).title),
        colour="method",
        by=[by, "model", "task"],
    ).figure
    return figure.update_yaxes(type="log") if name == "perplexity" else figure


def _inside(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    heads = result.tables["heads"]
    if name == "head_sparsity":
        return head_map(
            heads, name, "Share of the head's weights that are zero", ["condition"], signed=False
        )
    if name == "output_change":
        return head_map(
            heads, name, "Change in the head's output (relative norm)", ["condition"], signed=False
        )
    if name == "importance":
        heads = heads.assign(
            label=[
                f"L{layer}H{head}"
                for layer, head in zip(heads["layer"], heads["head"], strict=True)
            ]
        )
        titles = (
            f"Effect on {result.meta['metric']}, dense",
            f"Effect on {result.meta['metric']}, pruned",
        )
        return scatter(
            heads,
            "effect_dense",
            "effect_pruned",
            titles,
            label="label",
            colour="condition",
            by=["condition"],
            named=5,
        )
    return _layers(result, summary, name, by)


def _attribution(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    if name != "both":
        return head_map(select(summary, name).dropna(subset="head"), "value", metric(name).title)
    keys = [key for key in ("model", "component") if key in summary]
    table = summary.pivot(index=keys, columns="metric", values="value").reset_index()
    table["kind"] = table["component"].str.contains("MLP").map({True: "MLP", False: "head"})
    titles = (metric("direct_effect").title, metric("ablation_effect").title)
    return scatter(
        table, "direct_effect", "ablation_effect", titles, label="component", colour="kind", named=8
    )


def mean_predictions(result: Result) -> pd.DataFrame:
    """Each layer's mean output. Without labels, probes have nothing else to show."""
    groups = [column for column in ("model", "task", "layer") if column in result.rows]
    return means(result.rows, groups, "p_probe", result.rows["p_probe"])


def _probes(result: Result, summary: pd.DataFrame, name: str, by: str | None) -> go.Figure:
    if name == "p_probe":
        table = mean_predictions(result).assign(detector="probe")
        titles = ("Layer", "Mean probability of label 1 (0–1)")
        return curves(table, "layer", titles, colour="detector", by=[by, "model", "task"]).figure
    split = varying(summary, ["model", "task"])
    if by is not None:
        split = list(dict.fromkeys([by, *split]))
    parts = list(panels(summary, split))
    canvas = Canvas([title for title, _ in parts], "Layer", metric(name).title)
    palette = colours(summary["detector"])
    for panel, (_, part) in enumerate(parts):
        for detector, line in part.groupby("detector", sort=False):
            flat = detector not in ("probe", "shuffled labels")
            line = line.assign(low=float("nan"), high=float("nan")) if flat else line
            canvas.curve(
                panel,
                line,
                "layer",
                str(detector),
                palette[detector],
                "dash" if flat else "solid",
                markers=not flat,
            )
        canvas.level(panel, 0.5, [part["layer"].min(), part["layer"].max()], "chance")
    return canvas.figure.update_xaxes(dtick=1 + int(summary["layer"].max()) // 13)


_FIGURES: dict[str, Callable[[Result, pd.DataFrame, str, str | None], go.Figure]] = {
    "lens": _layers,
    "tokens": _tokens,
    "evaluate": _dots,
    "perplexity": _dots,
    "generate": _dots,
    "sweep": _sweep,
    "search": _search,
    "compare": comparison_figure.draw,
    "sparsity": _sparsity,
    "inside": _inside,
    "attribution": _attribution,
    "knockout": _layers,
    "probes": _probes,
    "pathways": pathway_figures.draw,
}
