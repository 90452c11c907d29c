"""Where a sequence of tokens came from."""

from __future__ import annotations


class Label(str):
    """The words by which an error names an example, such as "example 3 of ioi".

    Attributes:
        task: The task's name.
        number: The example's index in the task as the user gave it.
    """

    task: str
    number: int

    @classmethod
    def of(cls, task: str, number: int, noun: str = "example") -> Label:
        label = cls(f"{noun} {number} of {task}")
        label.task, label.number = task, number
        return label
