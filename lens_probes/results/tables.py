"""Tables as HTML, CSV and LaTeX, in which users' text stays text."""

from __future__ import annotations

import html
from typing import Any

import pandas as pd

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "[": "{[}",
        "\n": " ",
    }
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "×": r"$\times$",
        "Δ": r"$\Delta$",
    }
)


def literal(text: Any) -> str:
    """HTML that shows this text. MathJax pairs no delimiters across elements."""
    escaped = html.escape(str(text))
    return escaped.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None or value is pd.NA else str(value)


def as_html(table: pd.DataFrame, limit: int) -> str:
    head = "".join(f"<th>{literal(column)}</th>" for column in table)
    body = "".join(
        "<tr>" + "".join(f"<td>{literal(cell(value))}</td>" for value in row) + "</tr>"
        for row in table.head(limit).itertuples(index=False)
    )
    rest = (
        f"<p><small>The first {limit} of {len(table)} rows.</small></p>"
        if len(table) > limit
        else ""
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{rest}"


def as_csv(table: pd.DataFrame) -> str:
    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + value if is_formula else value

    return str(table.map(inert).to_csv(index=False))


def as_latex(table: pd.DataFrame) -> str:
    def line(values: Any) -> str:
        return " & ".join(cell(value).translate(_LATEX) for value in values) + r" \\"

    columns = "".join(
        "r" if pd.api.types.is_numeric_dtype(dtype) else "l" for dtype in table.dtypes
    )
    body = map(line, table.itertuples(index=False))
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            line(table),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
            "",
        ]
    )
