"""From the text of the options to what the package's functions take."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import lens_probes as lp
from lens_probes.arguments import one_of


def comma_separated(*texts: str) -> list[str]:
    return [word.strip() for text in texts for word in text.split(",") if word.strip()]


def named(
    texts: Iterable[str] | None, flag: str, default_name: Callable[[str], str] | None = None
) -> dict[str, str]:
    """Read a repeated NAME=VALUE option. `default_name` gives a name to a value that has none."""
    values: dict[str, str] = {}
    for text in texts or ():
        if "=" not in text and default_name is not None:
            text = f"{default_name(text)}={text}"
        name, equals, value = text.partition("=")
        if not equals or name in values:
            raise ValueError(f"{flag} {text}: write NAME=VALUE, with each name once.")
        values[name] = value
    return values


def sparsity(text: str) -> float | str:
    if ":" in text:
        return text
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--sparsity {text} is neither a fraction nor n:m.") from None


def template(text: str | None) -> str | None:
    return text and text.replace("\\n", "\n")


def loading(backend: str, device: str | None, dtype: str | None) -> dict[str, Any]:
    """The arguments of `load_model`."""
    placement = {"device_map": device} if device == "auto" else {"device": device}
    return {"backend": backend, "dtype": dtype, **placement}


def tasks(
    texts: Iterable[str],
    limit: int | None,
    columns: list[str] | None = None,
    wrapper: str | None = None,
    chat: bool = False,
) -> list[Any]:
    """Load what --task lists. `wrapper` is the text of --template."""
    sources = []
    for text in texts:
        # A file's name can hold a comma. Unlike Path.exists, this takes a text of any length.
        sources += [text] if os.path.exists(text) else comma_separated(text)
    roles = named(columns, "--column") or None
    return [
        lp.load_task(source, limit=limit, columns=roles, template=template(wrapper), chat=chat)
        for source in sources
    ]


def ablation(
    name: str, site: Any, reference: str | None, measured: list[Any]
) -> Callable[..., Any]:
    """A function from heads to an intervention. Unless given, the reference is the `measured` tasks."""
    one_of("--ablation", name, ("zero", "mean", "layer-mean", "resample"))
    if name == "zero":
        return partial(lp.scale_heads, site=site)
    if name == "layer-mean":
        return partial(lp.layer_mean_heads, site=site)
    if reference:
        prompts = lp.load_task(reference)
    else:
        prompts = lp.Task("the examples", (example for task in measured for example in task))
    function = lp.mean_heads if name == "mean" else lp.resample_heads
    return partial(function, reference=prompts, site=site)
