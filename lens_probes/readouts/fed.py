"""Keep the first sequence of each task as it was fed, for the result's table `preview`."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

from lens_probes.data.items import Item
from lens_probes.data.labels import Label
from lens_probes.data.preview import COLUMNS, fed_tokens
from lens_probes.engine.runner import Runner

_KEY = "the first item of each task"


def note_fed(runner: Runner, items: Iterable[Item]) -> None:
    """Call this with what a readout feeds. Of each task, the first item of the first call is kept."""
    firsts = runner.memo.setdefault(_KEY, {})
    for item in items:
        if isinstance(item.label, Label):
            firsts.setdefault(item.label.task, (item.label.number, item))


def preview_table(runner: Runner) -> pd.DataFrame | None:
    """The noted items, with the columns of `Preview.tokens`. None if there is nothing to show."""
    try:
        records = [
            (task, number, *token)
            for task, (number, item) in runner.memo.get(_KEY, {}).items()
            for token in fed_tokens(runner.encoder, item)
        ]
    except Exception:  # A home-made tokenizer can fail in any way, and the run must not be lost.
        return None
    return pd.DataFrame(records, columns=COLUMNS) if records else None
