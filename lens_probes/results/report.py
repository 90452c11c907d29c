"""One self-contained HTML page, and a result's look in a notebook."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from plotly.offline import get_plotlyjs

from lens_probes.results import figures, storage
from lens_probes.results.summary import LEVEL
from lens_probes.results.tables import as_html, literal

if TYPE_CHECKING:
    from lens_probes.results.result import Result

_STYLE = """
body { font: 15px/1.5 Helvetica, Arial, sans-serif; color: #1a1a1a;
  max-width: 1000px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2em; border-bottom: 2px solid #0072B2 } h3 { margin-bottom: .3em }
table { border-collapse: collapse; font-size: 13px; display: block; overflow-x: auto }
th, td { padding: 2px 10px; text-align: left; border-bottom: 1px solid #e3e3e3; white-space: pre-wrap }
pre { background: #f5f5f5; padding: .8em; overflow-x: auto; white-space: pre-wrap; font-size: 12px }
summary { cursor: pointer; color: #0072B2 } figure { margin: 1em 0 2em } figcaption { color: #555; font-size: 13px }
.interventions { font: 12px/1.5 monospace; color: #555; list-style: none; padding: 0 }
.warnings { background: #fff6e0; border-left: 4px solid #E69F00; padding: .5em 1em .5em 2em }
"""
_CAPTIONS = {
    "lens": "Each layer's residual stream, decoded as if it were the last.",
    "tokens": "The top prediction of each layer at each position.",
    "sweep": "Each head is ablated alone.",
    "search": "Heads are added one at a time, each the best given those before it.",
    "compare": "Heads are ablated cumulatively; level lines are whole-model conditions.",
    "attribution": (
        "A component whose direct effect exceeds its ablation effect is being repaired by later "
        "ones."
    ),
    "pathways": (
        "A sample is Q-anchored at a layer if that layer's probe changes its mind when attention "
        "to the question's key tokens is blocked. A gap that lies in its grey band, or between that "
        "and zero, is no more than shuffled data gives."
    ),
}
_CLOSED = ("samples", "tokens", "perplexity")  # Tables too long to be worth reading in a page.


def write_report(
    results: Mapping[str, Result],
    path: str | Path,
    *,
    title: str = "lens_probes report",
    command: str | None = None,
) -> Path:
    """Write results, each under its heading, as one HTML file that needs no network.

    The page says what was run, then the findings, the warnings, and how to repeat it.
    """
    runs = pd.DataFrame(
        [
            _run(name, meta)
            for name, result in results.items()
            for meta in result.meta.get("runs", [result.meta])
        ]
    )
    warnings = [
        f"{name}: {warning}" for name, result in results.items() for warning in result.warnings
    ]
    repeat = f"<pre>{literal(command)}</pre>" if command else ""
    for name, result in results.items():
        settings = json.dumps(result.meta, indent=1, default=str, ensure_ascii=False)
        repeat += _folded(f"Settings of “{name}”", f"<pre>{literal(settings)}</pre>")
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<link rel="icon" href="data:,"><title>{html.escape(title)}</title><style>{_STYLE}</style>
<script>{get_plotlyjs()}</script></head><body>
<h1>{literal(title)}</h1>
<h2>What was run</h2>{as_html(runs, 200)}
<h2>Findings</h2><p>Bands and bars are 95 % intervals over examples.</p>
{"".join(_section(name, result) for name, result in results.items())}
<h2>Warnings</h2>{_listed(warnings, "warnings") or "<p>None.</p>"}
<h2>How to repeat it</h2>{repeat}
</body></html>"""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name == "report.html":
        storage.require_our_report(path)
    storage.write_atomically(path, page.encode())
    return path


def notebook_view(result: Result) -> str:
    warnings = _listed((f"Warning: {warning}" for warning in result.warnings), "warnings")
    heading = f"<p><b>{literal(result.kind)}</b>, {len(result.rows)} rows</p>"
    body = (
        heading
        + _listed(result.findings)
        + warnings
        + as_html(headline(result), 24)
        + _strips(result)
    )
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def headline(result: Result) -> pd.DataFrame:
    """The few rows of the summary to read first."""
    if result.kind == "pathways":
        return result.tables["detectors"]
    if result.kind == "tokens":
        rows = result.rows[result.rows["position"] == result.rows["position"].max()]
        return rows.drop(columns=["task", "example"])
    if result.kind == "probes" and "label" not in result.rows:
        return figures.mean_predictions(result)[
            lambda table: table.columns.intersection(["model", "task", "layer", *LEVEL])
        ]
    table = result.ranked() if result.kind == "sweep" else result.summary()
    if result.kind in ("lens", "inside"):
        last = (
            table.groupby("model")["layer"].transform("max")
            if "model" in table
            else table["layer"].max()
        )
        return table[
            (table["layer"] == last) & table["metric"].isin(["accuracy", "prob", "logit_diff"])
        ]
    if result.kind in ("compare", "sparsity") and "average" in set(table["task"]):
        table = table[(table["task"] == "average") | (table["metric"] == "perplexity")]
    if result.kind == "compare":
        shown = (table["metric"] == "acc") & table["n_heads"].isin([0, table["n_heads"].max()])
        return table[shown].drop(columns=["series", "operation", "site", "n_heads"])
    return table


def _run(name: str, meta: Mapping[str, Any]) -> dict[str, Any]:
    model = meta.get("model", {})
    data = ", ".join(f"{task} ({about['n']})" for task, about in meta.get("data", {}).items())
    return {
        "Section": name,
        "Model": model.get("name"),
        "Precision": model.get("dtype"),
        "Data (examples)": data,
        "BOS": meta.get("bos"),
    }


def _interventions(result: Result) -> str:
    """What each condition is. A long list stays in the settings."""
    named = result.meta.get("runs", [result.meta])[0].get("interventions", {})
    lines = [f"{name}: {' + '.join(parts)}" for name, parts in named.items()]
    return _listed(lines, "interventions") if len(lines) <= 6 else ""


def _section(name: str, result: Result) -> str:
    parts = [
        f"<h3>{literal(name)}</h3><p>{_CAPTIONS.get(result.kind, '')}</p>",
        _interventions(result),
        _listed(result.findings),
    ]
    if result.warnings:
        parts.append(f"<p><b>Read with the {len(result.warnings)} warning(s) at the end.</b></p>")
    for view in figures.views(result):
        plot = result.plot(view).to_html(
            full_html=False, include_plotlyjs=False, config={"displaylogo": False}
        )
        parts.append(f"<figure>{plot}</figure>")
    parts += [
        as_html(headline(result), 16 if result.kind == "sweep" else 48),
        _strips(result),
        _folded("Full summary", as_html(result.summary(), 600)),
    ]
    parts += [
        _folded(f"Table: {key}", as_html(table, 600))
        for key, table in result.tables.items()
        if key not in _CLOSED and len(table)
    ]
    return "".join(parts)


def _strips(result: Result) -> str:
    """A few prompts token by token, with what was blocked and what was read."""
    if "tokens" not in result.tables:
        return ""
    shades = {"key": "#E69F0080", "random": "#cccccc", "answer": "#56B4E980", "": "none"}

    def token(text: str, role: str) -> str:
        style = f"background:{shades[role]};border-right:1px solid #bbb;white-space:pre-wrap"
        return f'<span style="{style}">{literal(text.replace(chr(10), "↵"))}</span>'

    table = result.tables["tokens"]
    prompts = table.groupby(
        [key for key in ("model", "task", "example") if key in table], sort=False
    )
    lines = ["".join(map(token, own["token"], own["role"])) for _, own in prompts]
    legend = " ".join(
        token(f" {label} ", role)
        for role, label in (
            ("key", "blocked key tokens"),
            ("random", "random control"),
            ("answer", "answer"),
        )
    )
    return f"<p>{legend}</p>" + "".join(
        f'<p style="font:12px monospace">{line}</p>' for line in lines
    )


def _listed(lines: Iterable[str], style: str = "") -> str:
    entries = "".join(f"<li>{literal(line)}</li>" for line in lines)
    return f'<ul class="{style}">{entries}</ul>' if entries else ""


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{literal(title)}</summary>{body}</details>"
