"""Group items into batches by a token budget, and find the tokens that a batch shares."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from copy import copy
from itertools import groupby

import torch

from lens_probes.data.tokens import Item
from lens_probes.engine.plan import Frame, Marker
from lens_probes.models.packing import Packing

# Attention alone sees the padded batch, so that may be this many times the budget.
_SPREAD = 4


def group(
    items: Sequence[Item], budget: int, *, share: bool, pad: bool = True, grow: int = 0
) -> list[list[int]]:
    """Indices of items, a list per batch, with about `budget` tokens to compute in each.

    The batches do not depend on the order of the items.

    Args:
        share: Count a common prefix once and padding not at all.
        pad: False keeps sequences of different lengths apart.
        grow: Tokens that generation will add to every item, each in a row of its own.
    """

    def order(index: int) -> tuple[int, tuple[int, ...]]:
        item = items[index]
        return _length_class(item.n_prompt) if share else len(item.ids), item.ids

    ranked = sorted(range(len(items)), key=order)
    runs = (
        [ranked] if pad else [list(run) for _, run in groupby(ranked, lambda i: len(items[i].ids))]
    )
    batches: list[list[int]] = []
    for run in runs:
        batch: list[int] = []
        tokens = rows = width = 0
        for index in run:
            ids = items[index].ids
            new = len(ids) - (_common(items[batch[-1]].ids, ids) if batch and share else 0)
            own_row = bool(new or grow)
            tokens, rows, width = tokens + new, rows + own_row, max(width, len(ids) + grow)
            if (
                batch
                and own_row
                and (tokens > budget or rows * width > budget * (_SPREAD if share else 1))
            ):
                batches.append(batch)
                batch, tokens, rows, width = [], len(ids), 1, len(ids) + grow
            batch.append(index)
        batches.append(batch)
    return [batch for batch in batches if batch]


class Batch:
    """Items laid out as padded rows, and the distinct tokens among them.

    Attributes:
        packing: None on the plain path, where every place of the batch is computed.
        row_of: The row of each item. Items with the same tokens and edits share one.
        nodes: The distinct tokens that some item reads; `places` says where each sits.
        read_row: For every read of every item in turn, its index into `nodes`.
        read_item: For every read, its item.

    Args:
        apart: Pack, but let no two items share a token, so that each has gradients of its own.
    """

    def __init__(
        self,
        items: Sequence[Item],
        markers: Sequence[Marker] = (),
        *,
        share: bool,
        left: bool = False,
        apart: bool = False,
    ) -> None:
        self.items = items
        paths = _paths(items, markers, apart) if share else [[] for _ in items]
        rows: dict[Hashable, int] = {}
        # Generation goes on from each row by itself, so there every item keeps its own.
        ends = [path[-1] if share and not left else index for index, path in enumerate(paths)]
        self.row_of = [rows.setdefault(end, len(rows)) for end in ends]
        owners = list({row: index for index, row in enumerate(self.row_of)}.values())
        width = max(len(item.ids) for item in items)

        def padded(values: Sequence[int], fill: int) -> list[int]:
            padding = [fill] * (width - len(values))
            return [*padding, *values] if left else [*values, *padding]

        self.tokens = torch.tensor([padded(items[i].ids, items[i].ids[0]) for i in owners])
        positions = torch.tensor([padded(range(len(items[i].ids)), -1) for i in owners])
        self.frame = Frame([items[i] for i in owners], positions)
        node = place = torch.arange(positions.numel())
        self.packing = None
        if share:
            node = torch.tensor([padded(paths[i], paths[i][0]) for i in owners]).flatten()
            real = positions.flatten() >= 0
            first = place.new_full((int(node.max()) + 1,), len(place))
            place = first.scatter_reduce(0, node[real], place[real], "amin")
            self.packing = Packing(node.view_as(positions), place)
        read = [
            row * width + position + (width - len(item.ids) if left else 0)
            for item, row in zip(items, self.row_of, strict=True)
            for position in item.reads
        ]
        self.nodes, self.read_row = node[read].unique(return_inverse=True)
        self.places = place[self.nodes]
        self.read_item = torch.tensor([i for i, item in enumerate(items) for _ in item.reads])

    def repeated(self, count: int) -> Batch:
        """Several copies of a packed batch as one, for running only: they share no tokens."""
        assert self.packing is not None
        node, place = self.packing.node, self.packing.place
        copies, stacked = range(count), copy(self)
        stacked.tokens = self.tokens.repeat(count, 1)
        stacked.frame = Frame([*self.frame.items] * count, self.frame.positions.repeat(count, 1))
        stacked.nodes = torch.cat([self.nodes + i * len(place) for i in copies])
        stacked.packing = Packing(
            torch.cat([node + i * len(place) for i in copies]),
            torch.cat([place + i * node.numel() for i in copies]),
        )
        return stacked


def _paths(items: Sequence[Item], markers: Sequence[Marker], apart: bool) -> list[list[int]]:
    """Each item's path through the tree of prefixes. A node is a token with its history of edits."""
    tree: dict[Hashable, int] = {}
    paths = []
    for index, item in enumerate(items):
        marks = list(zip(*(marker.codes(item) for marker in markers), strict=True)) or [()]
        path, node = [], -1 - index * apart
        for position, token in enumerate(item.ids):
            node = tree.setdefault((node, token, marks[min(position, len(marks) - 1)]), len(tree))
            path.append(node)
        paths.append(path)
    return paths


def _length_class(length: int) -> int:
    """Coarse for short prompts, to keep shared prefixes together; fine where padding costs more."""
    return length.bit_length() if length < 64 else int(6 * math.log2(length))


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
