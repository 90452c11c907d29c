"""Turn whatever a user has (a name, a file, a table, a list) into tasks."""

from __future__ import annotations

import difflib
import operator
import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lens_probes.data.choices import AnswerFormat
from lens_probes.data.columns import Columns
from lens_probes.data.example import Example, Span, Task
from lens_probes.data.files.frames import is_frame, read_frame
from lens_probes.data.files.reading import SUFFIXES, read_table
from lens_probes.data.named import NAMES, load_named
from lens_probes.data.rows import to_examples

RESERVED_NAME = "average"


def load_task(
    source: Any,
    *,
    split: str | None = None,
    limit: int | None = None,
    seed: int | None = None,
    columns: Columns | None = None,
    template: str | None = None,
    chat: bool = False,
    name: str | None = None,
    key: Callable[[str], Span | None] | None = None,
    answer_format: AnswerFormat | None = None,
    encoding: str | None = None,
) -> Task:
    """Load a named sequence of examples.

    Args:
        source: A task's name, a file, a `datasets.Dataset`, a DataFrame, a `Task`, or a list of
            examples, literal prompts or chats. A bare string is always a name or a path.
        split: A named task's split, a workbook's sheet, or a key of a JSON file or `DatasetDict`.
        limit: Keep at most this many rows: the first ones, or with `seed` a sample.
        seed: Shuffle the rows before `limit`. A smaller sample is the start of a larger one.
        columns: Role to column, such as `{"prompt": "Frage", "choices": ["a", "b"]}`, where the
            usual column names do not settle it.
        template: Text around each prompt, which goes at `{prompt}`. Spans move with it.
        chat: Put each prompt in a user turn.
        name: The task's name in results. By default the source's name or the file's stem.
        key: A function from a question to its `key` span, in place of the one it would get.
        answer_format: How a multiple-choice table names its answers, where the values leave that
            open: `"text"`, `"letter"`, `"index0"` or `"index1"`.
        encoding: A text file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.

    >>> lp.load_task("capitals", limit=2, template="Fact: {prompt}")[0].prompt
    'Fact: The capital of France is'
    """
    pick = partial(
        _pick, limit=_whole_number("limit", limit, 1), seed=_whole_number("seed", seed, 0)
    )
    examples: Sequence[Example]
    if isinstance(source, str) and source in NAMES:
        _refuse(repr(source), columns=columns, answer_format=answer_format, encoding=encoding)
        source_name, examples = source, load_named(source, split, pick)
    else:
        if isinstance(source, str | os.PathLike):
            path = _existing_file(source)
            table = read_table(path, split=split, columns=columns, encoding=encoding)
            source_name, examples = path.stem, to_examples(table, columns, answer_format)
        elif is_frame(source):
            _refuse("a table in memory", encoding=encoding)
            source_name = "examples"
            examples = to_examples(read_frame(source, split), columns, answer_format)
        else:
            _refuse("a list of examples", split=split, columns=columns)
            _refuse("a list of examples", answer_format=answer_format, encoding=encoding)
            source_name = source.name if isinstance(source, Task) else "examples"
            examples = _literal(source)
        examples = [examples[index] for index in pick(len(examples))]
    if not examples:
        raise ValueError(f"The task {name or source_name!r} has no examples. Give at least one.")
    if key is not None:
        examples = [_with_key(example, key(example.text)) for example in examples]
    if template is not None or chat:
        template = "{prompt}" if template is None else template
        examples = [example.wrap(template, chat=chat) for example in examples]
    return Task(source_name if name is None else name, examples)


def as_tasks(source: Any, *, limit: int | None = None, names_only: bool = False) -> list[Task]:
    """The tasks that a readout's `examples` or `tasks` argument stands for.

    That is one source of `load_task`, a list of sources, or a mapping from name to source. A list
    of strings holds literal prompts, unless all are task names or files, or `names_only` is set.
    """
    if isinstance(source, Iterable) and not _is_source(source) and not isinstance(source, Mapping):
        source = list(source)
    if isinstance(source, Mapping) and not is_frame(source):
        tasks = [load_task(item, limit=limit, name=str(name)) for name, item in source.items()]
    elif isinstance(source, list) and _lists_sources(source, names_only):
        tasks = [load_task(item, limit=limit) for item in source]
    else:
        tasks = [load_task(source, limit=limit)]
    if not tasks:
        raise ValueError("There are no tasks. Give at least one.")
    for name, count in Counter(task.name for task in tasks).items():
        if count > 1 or name == RESERVED_NAME:
            cause = f"is used {count} times" if count > 1 else "is kept for the mean over tasks"
            raise ValueError(
                f"The task name {name!r} {cause}. Name the tasks with a mapping, "
                "such as {'first': ..., 'second': ...}."
            )
    return tasks


def as_task(source: Any, *, limit: int | None = None) -> Task:
    """Like `as_tasks`, where there must be exactly one."""
    tasks = as_tasks(source, limit=limit)
    if len(tasks) > 1:
        raise ValueError(f"Give one task here, not {len(tasks)}: {[task.name for task in tasks]}.")
    return tasks[0]


def _is_source(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Task) or is_frame(item)


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping)


def _lists_sources(items: list[Any], names_only: bool) -> bool:
    """Whether a list holds several tasks, rather than the examples of one."""
    if any(isinstance(item, Example) or _is_chat(item) for item in items):
        return False
    if not all(isinstance(item, str) for item in items):
        return any(_is_source(item) or isinstance(item, list | tuple) for item in items)
    if names_only:
        return True
    known = [item for item in items if item in NAMES or os.path.isfile(os.path.expanduser(item))]
    others = [item for item in items if item not in known]
    # A lone word beside task names may be a misspelt one. Sentences are plainly prompts.
    paths = [item for item in others if Path(item).suffix.lower() in SUFFIXES and " " not in item]
    if others and len(paths) == len(others):
        return True
    if known and others and not any(len(item.split()) > 1 for item in others):
        raise ValueError(
            f"{known[0]!r} is a task or a file, but {others[0]!r} is not.{_suggest(others[0])} "
            "If these are literal prompts, pass load_task([...])."
        )
    return bool(items) and not others


def _literal(source: Any) -> list[Example]:
    if isinstance(source, Example):
        return [source]
    if isinstance(source, Mapping | bytes | set) or not isinstance(source, Iterable):
        raise TypeError(
            f"Cannot make a task from a {type(source).__name__}. Give a task's name, a file, a "
            "Dataset, a DataFrame, or a list of Examples or prompts."
        )
    examples = []
    for index, item in enumerate(source):
        if not isinstance(item, Example | str) and not _is_chat(item):
            raise TypeError(
                f"Item {index} is {item!r:.80}, not an Example, a prompt or a list of chat "
                "messages. Put a single chat in a list of its own, and records in a DataFrame."
            )
        examples.append(item if isinstance(item, Example) else Example(item))
    return examples


def _existing_file(source: str | os.PathLike[str]) -> Path:
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))
    if os.path.isfile(path):
        return path
    if text and os.path.isdir(path):
        raise ValueError(f"{text} is a folder. Give one of the files in it.")
    if not isinstance(source, str) or path.suffix.lower() in SUFFIXES or os.sep in text:
        raise FileNotFoundError(f"There is no file {text!r} (the working folder is {Path.cwd()}).")
    raise ValueError(
        f"{text[:80]!r} is neither a task nor a file.{_suggest(text)} The tasks are "
        f"{', '.join(NAMES)}. A literal prompt goes in a list, or in an Example."
    )


def _suggest(name: str) -> str:
    close = difflib.get_close_matches(name[:80].lower(), NAMES, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _refuse(what: str, **options: Any) -> None:
    for option, value in options.items():
        if value is not None:
            raise ValueError(f"{option}={value!r} has no effect on {what}. Leave it out.")


def _whole_number(option: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{option} must be a whole number from {least} up or None, not {value!r}.")
    return operator.index(value)


def _pick(count: int, *, limit: int | None, seed: int | None) -> list[int]:
    indices = list(range(count))
    if seed is not None:
        random.Random(seed).shuffle(indices)
    return indices[:limit]


def _with_key(example: Example, span: Span | None) -> Example:
    spans = {name: value for name, value in example.spans.items() if name != "key"}
    return replace(example, spans={**spans, "key": span} if span else spans)
