"""What every readout and study returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from lens_probes.head import Head
from lens_probes.public import public
from lens_probes.results import figures, kinds, pages, storage, tables
from lens_probes.results.clusters import ClusterBy
from lens_probes.results.indexes import read_index
from lens_probes.results.kinds import sweep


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

    Examples:
        >>> task = lp.load_task("capitals", limit=4)
        >>> result = lp.evaluate(model, task, {"no 1.2": lp.scale_heads("1.2")})
        >>> result.kind, len(result.rows)
        ('evaluate', 8)
    """

    kind: str
    rows: pd.DataFrame
    meta: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @public
    def summary(self, *, cluster: ClusterBy = None) -> pd.DataFrame:
        """The grouping columns, then `metric, value, low, high, n`: a level with its 95 % interval.

        Where there is a clean run, `delta, delta_low, delta_high` give the paired difference.
        Copies of a question count once in the intervals. If any examples belong together, the
        column `n_clusters` says how many separate sets the `n` examples form.

        Args:
            cluster: `"group"` or `"template"`. The intervals then allow for examples with the same
                value of that key in their `meta` being alike. The levels do not change.

        Examples:
            >>> result = lp.evaluate(model, lp.load_task("capitals", limit=4))
            >>> list(result.summary())[:7]
            ['condition', 'task', 'metric', 'value', 'low', 'high', 'n']
        """
        return kinds.summarise(self, cluster)

    @public
    def plot(
        self, metric: str | None = None, *, by: str | None = None, cluster: ClusterBy = None
    ) -> go.Figure:
        """A Plotly figure, which is returned and not shown.

        Args:
            metric: A metric of the summary, or another view that this kind of result has. An
                unknown name gives an error that lists them. By default, the main figure.
            by: A column of the summary, such as `"task"`. Each of its values gets a panel.
            cluster: `"group"` or `"template"`, as in `summary`.

        Examples:
            >>> result = lp.logit_lens(model, lp.load_task("capitals", limit=4))
            >>> result.plot("prob", by="task").layout.yaxis.title.text
            'Answer probability (0–1)'
        """
        return figures.draw(self, metric, by, cluster)

    def ranked(self) -> pd.DataFrame:
        """A sweep's summary, from the largest effect of either sign. Measured heads precede estimates.

        Examples:
            >>> sweep = lp.sweep_heads(model, lp.load_task("capitals", limit=4))
            >>> sweep.ranked()["delta"].abs().is_monotonic_decreasing
            True
        """
        if self.kind != "sweep":
            raise ValueError(f"Only a sweep ranks heads, and this is a result of {self.kind}.")
        return sweep.ranked(self, self.summary())

    @property
    def heads(self) -> list[Head]:
        """A search's heads in the order found, or a sweep's from the largest effect.

        Examples:
            >>> sweep = lp.sweep_heads(model, lp.load_task("capitals", limit=4))
            >>> len(sweep.heads)
            12
            >>> without_the_top_three = lp.scale_heads(sweep.heads[:3])
        """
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
        """Write Parquet and JSON into a folder, which `load_result` reads.

        An earlier result there is replaced; if the save is interrupted, one of the two is whole.
        Someone else's file under one of our names is refused with FileExistsError.

        Examples:
            >>> result = lp.evaluate(model, lp.load_task("capitals", limit=4))
            >>> (result.save("scores") / "rows.parquet").exists()
            True
        """
        return storage.write_result(Path(folder), *as_stored(self))

    def to_csv(self, path: str | Path) -> None:
        """Write the summary to a file. Text that a spreadsheet would run gets an apostrophe.

        Examples:
            >>> result = lp.evaluate(model, lp.load_task("capitals", limit=4))
            >>> result.to_csv("scores.csv")
        """
        storage.write_atomically(path, tables.as_csv(self.summary()).encode("utf-8-sig"))

    def to_latex(self) -> str:
        """The summary as a table for LaTeX's `booktabs` package.

        Examples:
            >>> result = lp.evaluate(model, lp.load_task("capitals", limit=4))
            >>> "toprule" in result.to_latex()
            True
        """
        return tables.as_latex(self.summary())

    def __repr__(self) -> str:
        lines = [f"Result({self.kind!r}, {len(self.rows)} rows)", *self.findings]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        return pages.render(
            "notebook.html",
            result=self,
            hooks=pages.hooks(self),
            headline=kinds.headline(self),
            prompts=pages.marked_prompts(self),
        )


@public
def load_result(folder: str | Path) -> Result:
    """Open a folder that `Result.save`, a command or a study wrote. This needs no model.

    A damaged folder, or one in a newer format, gives a ValueError that says so.

    Examples:
        >>> result = lp.evaluate(model, lp.load_task("capitals", limit=4))
        >>> lp.load_result(result.save("scores")).kind
        'evaluate'
    """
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


def from_stored(folder: Path, header: Mapping[str, Any]) -> Result:
    """The result that an index describes."""
    kind = kinds.named(header["kind"])
    for key in kind.needs_meta:
        if header["meta"].get(key) is None:
            raise ValueError(f"The result in {folder} is damaged: its meta lacks {key!r}.")
    for name in ("rows", *kind.needs_tables):
        if f"{name}.parquet" not in header["files"]:
            raise ValueError(f"The result in {folder} is damaged: it lists no {name}.parquet.")
    stored = storage.read_tables(folder, header)
    rows = stored.pop("rows")
    return Result(
        header["kind"], rows, header["meta"], stored, header["findings"], header["warnings"]
    )


@public
def combine(results: Iterable[Result] | Mapping[str, Result] | Result, *more: Result) -> Result:
    """Join results of one kind, adding a `model` column that plots make panels of.

    Args:
        results: A mapping from names to results, or a list of results, or the first result. Without
            a name, each goes by its model's. Results of one model on different tasks share a
            name, if the summary keeps tasks apart. Other repeats are numbered.
        more: Further results.

    Examples:
        >>> first = lp.evaluate(model, lp.load_task("capitals", limit=4))
        >>> second = lp.evaluate(model, lp.load_task("capitals", limit=8))
        >>> both = lp.combine({"few": first, "more": second})
        >>> both.summary()["model"].unique().tolist()
        ['few', 'more']
    """
    named = _with_names(results, more)
    kinds_and_metrics = {(result.kind, result.meta.get("metric")) for _, result in named}
    if len(kinds_and_metrics) != 1:
        given = sorted(map(str, kinds_and_metrics))
        raise ValueError(f"combine needs results of one kind and metric, not {given}.")
    ((kind, metric),) = kinds_and_metrics

    labelled = []
    taken: set[tuple[str, str]] = set()  # Pairs of a model's name and a task.
    for name, result in named:
        if "model" not in result.rows:
            result = _labelled(result, _free_name(name, result, taken))
        pairs = set(zip(result.rows["model"], result.rows["task"], strict=True))
        if pairs & taken:
            raise ValueError(
                f"Two of the results hold the same model and task: {min(pairs & taken)}."
            )
        taken |= pairs
        labelled.append(result)

    meta: dict[str, Any] = {"runs": [run for result in labelled for run in pages.runs(result)]}
    if metric is not None:
        meta["metric"] = metric
    if any(result.meta.get("custom_metric") for result in labelled):
        meta["custom_metric"] = True
    return Result(
        kind,
        pd.concat([result.rows for result in labelled], ignore_index=True),
        meta,
        _joined_tables(labelled),
        [finding for result in labelled for finding in result.findings],
        [warning for result in labelled for warning in result.warnings],
    )


def _with_names(
    results: Iterable[Result] | Mapping[str, Result] | Result, more: Iterable[Result]
) -> list[tuple[str | None, Result]]:
    """Each result that `combine` was given, with the name that it was given, if any."""
    named: list[tuple[str | None, Result]]
    if isinstance(results, Mapping):
        named = list(results.items())
    elif isinstance(results, Iterable):
        named = [(None, result) for result in results]
    else:
        named = [(None, results)]
    named += [(None, result) for result in more]
    return [(name, getattr(result, "result", result)) for name, result in named]  # Probes hold one.


def _free_name(given: str | None, result: Result, taken: set[tuple[str, str]]) -> str:
    """The given name or the model's, with a number if the summary would otherwise pool two runs."""
    keeps_tasks_apart = "task" in kinds.named(result.kind).groups
    tasks = set(result.rows["task"])
    in_use = {name for name, task in taken if task in tasks or not keeps_tasks_apart}
    name = wanted = given or str(result.meta.get("model", {}).get("name", "model"))
    count = 1
    while name in in_use:
        count += 1
        name = f"{wanted} ({count})"
    return name


def _labelled(result: Result, name: str) -> Result:
    """A copy with the model's name in front of each table, finding and warning."""

    def with_model(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(model=name)[["model", *table]]

    return replace(
        result,
        rows=with_model(result.rows),
        tables={key: with_model(table) for key, table in result.tables.items()},
        findings=[f"{name}: {finding}" for finding in result.findings],
        warnings=[f"{name}: {warning}" for warning in result.warnings],
    )


def _joined_tables(results: list[Result]) -> dict[str, pd.DataFrame]:
    by_name: dict[str, list[pd.DataFrame]] = {}
    for result in results:
        for name, table in result.tables.items():
            by_name.setdefault(name, []).append(table)
    return {name: pd.concat(same, ignore_index=True) for name, same in by_name.items()}
