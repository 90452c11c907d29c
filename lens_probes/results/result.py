"""What every readout and study returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from lens_probes.head import Head
from lens_probes.results import figures, report, storage, tables
from lens_probes.results.indexes import read_index
from lens_probes.results.summary import SUMMARIES, summarise


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Rows of measurements, and all that is derived from them.

    Attributes:
        kind: Which readout or study made it.
        rows: One row per example and condition (and layer, or head).
        meta: What is needed to repeat the run.
        tables: Further tables by name, such as the sparsity of each matrix.
        findings: What the numbers say, in words.
        warnings: Reasons to doubt them.
    """

    kind: str
    rows: pd.DataFrame
    meta: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def summary(self) -> pd.DataFrame:
        """The grouping columns, then `metric, value, low, high, n`: a level with its 95 % interval.

        Where there is a clean run, `delta, delta_low, delta_high` give the paired difference.
        """
        return summarise(self)

    def plot(self, metric: str | None = None, *, by: str | None = None) -> go.Figure:
        """A figure of one metric or view, with a panel for each value of the column `by`."""
        return figures.draw(self, metric, by)

    def ranked(self) -> pd.DataFrame:
        """A sweep's summary, from the largest effect of either sign. Measured heads precede estimates."""
        if self.kind != "sweep":
            raise ValueError(f"Only a sweep ranks heads, and this is a result of {self.kind}.")
        table = self.summary().assign(size=lambda table: -table["delta"].abs())
        return table.sort_values(["estimated", "size"], kind="stable", ignore_index=True).drop(
            columns="size"
        )

    @property
    def heads(self) -> list[Head]:
        """A search's heads in the order found, or a sweep's from the largest effect."""
        if "model" in self.rows and self.rows["model"].nunique() > 1:
            raise ValueError(
                "This result combines several models. Take the heads of each before combining."
            )
        table = self.tables["heads"] if self.kind == "search" else self.ranked()
        return [
            Head(int(layer), int(head))
            for layer, head in zip(table["layer"], table["head"], strict=True)
        ]

    def save(self, folder: str | Path) -> Path:
        """Write Parquet and JSON, which `load_result` reads. An earlier result there is replaced."""
        return storage.write_result(Path(folder), *as_stored(self))

    def to_csv(self, path: str | Path) -> None:
        """Write the summary. Text that a spreadsheet would run as a formula gets an apostrophe."""
        storage.write_atomically(path, tables.as_csv(self.summary()).encode("utf-8-sig"))

    def to_latex(self) -> str:
        """The summary as a booktabs table."""
        return tables.as_latex(self.summary())

    def __repr__(self) -> str:
        lines = [f"Result({self.kind!r}, {len(self.rows)} rows)", *self.findings]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        return report.notebook_view(self)


def load_result(folder: str | Path) -> Result:
    """Open what `Result.save` wrote."""
    return from_stored(Path(folder), read_index(Path(folder) / "result.json"))


def as_stored(result: Result) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """What goes into a result's index, and its tables with the rows among them."""
    header = {
        "kind": result.kind,
        "meta": result.meta,
        "findings": result.findings,
        "warnings": result.warnings,
    }
    return header, {"rows": result.rows, **result.tables}


_NEEDED_TABLES = {
    "search": ["heads"],
    "compare": ["chance"],
    "inside": ["heads"],
    "pathways": ["detectors", "auroc", "gaps", "samples"],
}


def from_stored(folder: Path, header: Mapping[str, Any]) -> Result:
    """The result that an index describes."""
    kind = header["kind"]
    if kind not in SUMMARIES:
        raise ValueError(
            f"{folder} holds a result of the unknown kind {kind!r}. Upgrade lens_probes."
        )
    if kind in ("sweep", "search", "inside") and header["meta"].get("metric") is None:
        raise ValueError(f"The result in {folder} is damaged: its meta lacks 'metric'.")
    for name in ("rows", *_NEEDED_TABLES.get(kind, [])):
        if f"{name}.parquet" not in header["files"]:
            raise ValueError(f"The result in {folder} is damaged: it lists no {name}.parquet.")
    stored = storage.read_tables(folder, header)
    rows = stored.pop("rows")
    return Result(kind, rows, header["meta"], stored, header["findings"], header["warnings"])


def combine(results: Iterable[Result] | Mapping[str, Result] | Result, *more: Result) -> Result:
    """Join results of one kind, adding a `model` column that plots make panels of.

    A mapping gives the names; otherwise each result goes by its model's. Results of one model on
    different tasks share a name, if the summary keeps tasks apart. Other repeats are numbered.
    """
    if isinstance(results, Mapping):
        named: list[tuple[str | None, Result]] = list(results.items())
    else:
        named = [
            (None, result)
            for result in [*(results if isinstance(results, Iterable) else [results]), *more]
        ]
    named = [(name, getattr(own, "result", own)) for name, own in named]  # Probes hold one.
    kinds = {(result.kind, result.meta.get("metric")) for _, result in named}
    if len(kinds) != 1:
        raise ValueError(
            f"combine needs results of one kind and metric, not {sorted(map(str, kinds))}."
        )
    ((kind, metric),) = kinds
    parts: list[dict[str, pd.DataFrame]] = []
    runs, findings, warnings = [], [], []
    taken: set[tuple[str, str]] = set()
    for given, result in named:
        own = {"rows": result.rows, **result.tables}
        prefix = ""
        if "model" not in result.rows:
            name = base = given or str(result.meta.get("model", {}).get("name", "model"))
            count = 1
            # A summary that pools its tasks must not pool two runs.
            tasks = (
                set(result.rows["task"])
                if "task" in SUMMARIES[kind][0]
                else {task for _, task in taken}
            )
            while any((name, task) in taken for task in tasks):
                count += 1
                name = f"{base} ({count})"
            own = {key: table.assign(model=name)[["model", *table]] for key, table in own.items()}
            prefix = f"{name}: "
        pairs = set(zip(own["rows"]["model"], own["rows"]["task"], strict=True))
        if pairs & taken:
            raise ValueError(
                f"Two of the results hold the same model and task: {min(pairs & taken)}."
            )
        taken |= pairs
        parts.append(own)
        runs += result.meta.get("runs", [result.meta])
        findings += [prefix + text for text in result.findings]
        warnings += [prefix + text for text in result.warnings]
    names = dict.fromkeys(name for part in parts for name in part)
    joined = {
        name: pd.concat([part[name] for part in parts if name in part], ignore_index=True)
        for name in names
    }
    meta = {"runs": runs} | ({} if metric is None else {"metric": metric})
    return Result(kind, joined.pop("rows"), meta, joined, findings, warnings)
