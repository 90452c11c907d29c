"""Tables that are already in memory: DataFrames and Hugging Face data sets."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from lens_probes.data.files.table import Table, check_distinct, located, numbered


def is_frame(source: Any) -> bool:
    return _is_instance(source, "pandas", "DataFrame") or _is_instance(
        source, "datasets", "Dataset", "DatasetDict"
    )


def read_frame(source: Any, split: str | None) -> Table:
    if _is_instance(source, "datasets", "DatasetDict"):
        if split not in source and (split is not None or len(source) != 1):
            raise ValueError(f"Choose a split of the DatasetDict from {list(source)}: split=...")
        source = source[split or next(iter(source))]
    elif split is not None:
        raise ValueError(f"A {type(source).__name__} has no splits. Leave out split={split!r}.")
    if not _is_instance(source, "pandas", "DataFrame"):
        return numbered("The Dataset", map(_plain, source.with_format(None)))
    with located("The DataFrame"):
        check_distinct(map(str, source.columns))
    records = source.astype(object).where(source.notna(), None).to_dict("records")
    return numbered("The DataFrame", map(_plain, records))


def _is_instance(source: Any, module: str, *classes: str) -> bool:
    """`isinstance` without the slow import: an instance means that the module is loaded."""
    kinds = [getattr(sys.modules.get(module), name, None) for name in classes]
    return any(isinstance(kind, type) and isinstance(source, kind) for kind in kinds)


def _plain(value: Any) -> Any:
    """Python's own types in place of NumPy's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
