"""Lay items out as a padded batch, and find the tokens that they share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from copy import copy

import torch
from jaxtyping import Int
from torch import Tensor

from lens_probes.data.items import Item
from lens_probes.engine.grouping import row_key
from lens_probes.engine.plan import Frame, Marker
from lens_probes.models.packing import Packing


class Batch:
    """Items as padded rows, and the distinct tokens (nodes) among them.

    A place is an index into the flattened padded batch. On the plain path every place is a node.

    Args:
        share: Take the fast path, on which a prefix that items have in common is computed once.
        left: Pad on the left, for generation. Every item then keeps a row of its own.
        apart: Let no two items share a token, so that each has gradients of its own.

    Attributes:
        packing: None on the plain path.
        nodes: The nodes that some item reads. A `Pass` holds one row for each.
        places: Where each of those sits.
        read_row: For every read of every item in turn, its index into `nodes`.
        read_item: For every read, its item.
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
        self.items, self._left = items, left
        self._width = max(len(item.ids) for item in items)
        paths = _paths(items, markers, apart) if share else None
        row_of = _assign_rows(items, paths, each_its_own=left or apart)
        item_in_row = list({row: index for index, row in enumerate(row_of)}.values())
        row_items = [items[index] for index in item_in_row]

        self.tokens = torch.tensor([self._padded(item.ids, item.ids[0]) for item in row_items])
        positions = torch.tensor([self._padded(range(len(item.ids)), -1) for item in row_items])
        self.packing = None
        node_at = place_of = torch.arange(positions.numel())
        if paths is not None:
            self.packing = self._pack([paths[index] for index in item_in_row], positions >= 0)
            node_at, place_of = self.packing.node.flatten(), self.packing.place
        self.frame = Frame(row_items, positions, self.packing)

        read_places = [
            row * self._width + position + (self._width - len(item.ids) if left else 0)
            for item, row in zip(items, row_of, strict=True)
            for position in item.reads
        ]
        self.nodes, self.read_row = node_at[read_places].unique(return_inverse=True)
        self.places = place_of[self.nodes]
        self.read_item = torch.tensor([i for i, item in enumerate(items) for _ in item.reads])

    def only(self, kept: Int[Tensor, "kept"]) -> Batch:
        """Some nodes of a packed batch, in ascending order, as a batch for running only."""
        assert self.packing is not None
        part, is_kept = copy(self), torch.isin(self.nodes, kept)
        part.packing = self.packing.only(kept)
        part.frame = Frame(self.frame.items, self.frame.positions, part.packing)
        part.nodes = torch.searchsorted(kept, self.nodes[is_kept])
        part.places = part.packing.place[part.nodes]
        part.tokens = self.tokens[:, -part.packing.node.shape[1] :]
        return part

    def repeated(self, count: int) -> Batch:
        """Several copies of a packed batch as one, for running only."""
        assert self.packing is not None
        stacked, n_nodes = copy(self), len(self.packing.place)
        stacked.tokens = self.tokens.repeat(count, 1)
        stacked.packing = self.packing.repeated(count)
        positions = self.frame.positions.repeat(count, 1)
        stacked.frame = Frame([*self.frame.items] * count, positions, stacked.packing)
        stacked.nodes = torch.cat([self.nodes + i * n_nodes for i in range(count)])
        return stacked

    def _padded(self, values: Sequence[int], fill: int) -> list[int]:
        padding = [fill] * (self._width - len(values))
        return [*padding, *values] if self._left else [*values, *padding]

    def _pack(self, paths: list[list[int]], is_real: Tensor) -> Packing:
        """Each node is represented by the first place at which it is not padding."""
        node = torch.tensor([self._padded(path, path[0]) for path in paths])
        places = torch.arange(node.numel()).view_as(node)
        beyond_all = places.new_full((int(node.max()) + 1,), node.numel())
        return Packing(node, beyond_all.scatter_reduce(0, node[is_real], places[is_real], "amin"))


def _assign_rows(
    items: Sequence[Item], paths: list[list[int]] | None, *, each_its_own: bool
) -> list[int]:
    """The row of each item. Items with the same tokens and edits can share one."""
    if each_its_own:
        return list(range(len(items)))
    rows: dict[Hashable, int] = {}
    keys = [
        row_key(item, index) if paths is None else paths[index][-1]
        for index, item in enumerate(items)
    ]
    return [rows.setdefault(key, len(rows)) for key in keys]


def _paths(items: Sequence[Item], markers: Sequence[Marker], apart: bool) -> list[list[int]]:
    """Each item's nodes. Two tokens are one node if they, their edits and all before them agree."""
    nodes: dict[Hashable, int] = {}
    paths = []
    for index, item in enumerate(items):
        codes = list(zip(*(marker.codes(item) for marker in markers), strict=True)) or [()]
        path, previous = [], -1 - index if apart else -1
        for position, token in enumerate(item.ids):
            code = codes[min(position, len(codes) - 1)]
            previous = nodes.setdefault((previous, token, code), len(nodes))
            path.append(previous)
        paths.append(path)
    return paths
