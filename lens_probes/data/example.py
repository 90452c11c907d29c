"""A task: a named sequence of examples.

`Example` itself is defined in `prompt`, because the encoder needs it and a task needs the encoder.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from lens_probes.data.chat import ChatOptions
from lens_probes.data.display import task_html, task_text
from lens_probes.data.preview import Preview, preview_tokens
from lens_probes.data.prompt import RESERVED_POSITIONS, Example, Messages, Range, Span
from lens_probes.data.tokens import Encoder
from lens_probes.public import public

__all__ = ["RESERVED_POSITIONS", "Example", "Messages", "Range", "Span", "Task"]


class Task(Sequence[Example]):
    """A named sequence of examples. A slice is a task of the same name.

    Args:
        name: What results call the task.
        examples: Any number of `Example`s. `load_task` makes a task from anything else.
        roles: For a task from a table, the role that each column got, or `"unused"`.
        warnings: What `load_task` doubted about the data. Results keep them.

    A notebook, or `print`, shows the first rows, the columns' roles and the warnings.

    >>> task = lp.Task("sums", [lp.Example("1 + 1 =", ["2"]), lp.Example("2 + 2 =", ["4"])])
    >>> task[1:]
    Task('sums', 1 examples)
    """

    def __init__(
        self,
        name: str,
        examples: Iterable[Example],
        *,
        roles: Mapping[str, str] | None = None,
        warnings: Iterable[str] = (),
    ) -> None:
        self.name = name
        self.roles = dict(roles or {})
        self.warnings = tuple(warnings)
        self._examples = tuple(examples)
        self._numbers: Sequence[int] = range(len(self._examples))  # See `derived`.

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Task: ...
    def __getitem__(self, index: int | slice) -> Example | Task:
        if isinstance(index, slice):
            return Task(self.name, self._examples[index], roles=self.roles, warnings=self.warnings)
        return self._examples[index]

    def __len__(self) -> int:
        return len(self._examples)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and (self.name, list(self)) == (other.name, list(other))

    def __hash__(self) -> int:
        return hash((self.name, len(self)))

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self)} examples)"

    def __str__(self) -> str:
        return task_text(repr(self), self, self.roles, self.warnings)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return task_html(repr(self), self, self.roles, self.warnings)

    @property
    def fingerprint(self) -> str:
        """A digest of everything in the examples."""
        text = json.dumps([vars(example) for example in self], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @public
    def preview(
        self,
        model: Any,
        *,
        limit: int = 3,
        bos: bool | None = None,
        chat_options: ChatOptions = None,
    ) -> Preview:
        """Show the tokens that the model is fed, with the spans and the gold answer marked.

        The model does not run. Prompts are shown as they stand, which is how the lens and the
        sweeps feed them; `generate` first poses a bare question (see its `ask`).

        Args:
            model: A model from `load_model`.
            limit: How many examples to show, from the first.
            bos: Whether a BOS token comes first. By default as for the lens and the sweeps.
                `evaluate` and `generate` follow Hugging Face, which adds none for some models.
            chat_options: Variables for the chat template, such as `{"enable_thinking": True}`.

        >>> preview = lp.load_task([("The capital of Peru is", "Lima")]).preview(model, bos=True)
        >>> preview.tokens["role"].iloc[0]
        'bos'
        """
        if not hasattr(model, "tokenizer") or not hasattr(model, "cfg"):
            raise TypeError(f"preview needs a model from load_model, not {model!r:.60}.")
        if not isinstance(limit, int) or limit < 1:
            raise ValueError(f"limit must be a whole number from 1 up, not {limit!r}.")
        if bos is None:
            bos = bool(model.cfg.default_prepend_bos)
        encoder = Encoder(model.tokenizer, bos=bos, chat_options=chat_options)
        return Preview(preview_tokens(encoder, self[:limit]), self.warnings)


def derived(
    task: Task, examples: Iterable[Example] | None = None, indices: Iterable[int] | None = None
) -> Task:
    """A study's own version of a task, in which errors and hooks still use the user's numbering.

    Args:
        examples: What stands in place of each chosen example. The example itself unless given.
        indices: Which examples to keep. All unless given.
    """
    kept = list(range(len(task)) if indices is None else indices)
    chosen = [task[index] for index in kept] if examples is None else examples
    version = Task(task.name, chosen, roles=task.roles, warnings=task.warnings)
    version._numbers = [task._numbers[index] for index in kept]
    return version
