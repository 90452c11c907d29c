"""Results as one self-contained HTML page."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from plotly.offline import get_plotlyjs

from lens_probes.public import public
from lens_probes.results import figures, kinds, pages, previews, storage
from lens_probes.results.kinds import headline
from lens_probes.results.result import Result

__all__ = ["headline", "write_report"]

# These are too long to be worth reading in a page, or are shown in another way.
_LONG_TABLES = ("samples", "tokens", "perplexity", "preview", "questions", "positions")
_MOST_TOKENS_UNFOLDED = 400
_MOST_INTERVENTIONS = 6  # A longer list is shown only among the settings.


@public
def write_report(
    results: Mapping[str, Result],
    path: str | Path,
    *,
    title: str = "lens_probes report",
    command: str | None = None,
) -> Path:
    """Write results as one HTML file that needs no network.

    The page says what was run, then the findings, the warnings, and how to repeat it. Each
    finding comes with the first example of each task, token by token as the model was fed it.

    Args:
        results: Each result under its heading.
        path: The file to write. Missing folders are made. A `report.html` that this package did
            not write is refused with FileExistsError.
        title: The page's heading.
        command: Text to show under "How to repeat it".

    Examples:
        >>> result = lp.evaluate(model, lp.load_task("capitals", limit=4))
        >>> lp.write_report({"Capitals": result}, "report.html", title="A first look").name
        'report.html'
    """
    path = Path(path)
    if path.name == "report.html":
        storage.require_our_report(path)
    runs = [_run(name, meta) for name, result in results.items() for meta in pages.runs(result)]
    page = pages.render(
        "report.html",
        title=title,
        command=command,
        plotly_js=get_plotlyjs(),
        runs=pd.DataFrame(runs),
        sections=[_section(name, result) for name, result in results.items()],
        warnings=[
            f"{name}: {warning}" for name, result in results.items() for warning in result.warnings
        ],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(path, page.encode())
    return path


def _run(name: str, meta: Mapping[str, Any]) -> dict[str, Any]:
    """A row of the table "What was run"."""
    model = meta.get("model", {})
    data = ", ".join(f"{task} ({about['n']})" for task, about in meta.get("data", {}).items())
    return {
        "Section": name,
        "Model": model.get("name"),
        "Precision": model.get("dtype"),
        "Data (examples)": data,
        "BOS": meta.get("bos"),
    }


def _section(name: str, result: Result) -> dict[str, Any]:
    """What the template shows of one result."""
    kind, summary = kinds.named(result.kind), result.summary()
    return {
        "name": name,
        "result": result,
        "kind": kind,
        "interventions": _interventions(result),
        "hooks": pages.hooks(result),
        "own_view": kind.html(result),
        "figures": [_figure(result, view) for view in figures.views(result)],
        "headline": kind.headline(result, summary),
        "prompts": pages.marked_prompts(result),
        "preview": _preview(result),
        "summary": summary,
        "tables": {
            key: table
            for key, table in result.tables.items()
            if key not in _LONG_TABLES and len(table)
        },
        "settings": json.dumps(result.meta, indent=1, default=str, ensure_ascii=False),
    }


def _preview(result: Result) -> dict[str, Any] | None:
    """None for a result that has no preview, such as one that an earlier release stored."""
    if "preview" not in result.tables:
        return None
    tokens = result.tables["preview"]
    return {"html": previews.as_html(tokens), "is_short": len(tokens) <= _MOST_TOKENS_UNFOLDED}


def _interventions(result: Result) -> list[str]:
    conditions = pages.runs(result)[0].get("interventions", {})
    if len(conditions) > _MOST_INTERVENTIONS:
        return []
    return [f"{name}: {' + '.join(edits)}" for name, edits in conditions.items()]


def _figure(result: Result, view: str) -> str:
    figure = result.plot(view)
    return str(
        figure.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False})
    )
