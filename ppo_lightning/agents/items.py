"""Sets and graphs as networks read them: the items of many observations, end to end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ppo_lightning.spaces.ragged import COUNT, PART, Packed, Ragged, packed
from ppo_lightning.spaces.sets import EDGES, ITEMS, LINKS

#: Sets that would together be padded to no more pairs of items than this are not told apart.
FEW_PAIRS = 2**15


class Items(NamedTuple):
    """The ``I`` items and ``E`` edges of ``N`` observations, as one graph in unconnected pieces.

    This is PyTorch Geometric's layout. Where sizes have to be fixed, all padding is one further
    observation, so an encoder need not know of it.
    """

    values: Tensor  #: ``[I, entry.item_size]``, normalised
    row: Tensor  #: ``[I]``: the observation that each item is in
    sizes: Tensor  #: ``[N]``: how many items each observation has
    edges: Tensor  #: ``[E, entry.edge_size]``, normalised
    links: Tensor  #: ``[2, E]``: each edge's two ends, as rows of ``values``
    start: Tensor  #: where each real observation's items begin
    shape: tuple[int, ...]  #: of the batch of real observations
    width: int  #: at least 1, and no observation has more items
    is_padded: bool

    def sum(self, values: Tensor) -> Tensor:
        """``[I, F]`` to ``[N, F]``. This, ``mean`` and ``max`` give 0 for an empty set."""
        return add_into(self.sizes.shape[0], self.row, values)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.sizes.clamp(min=1)[:, None]

    def max(self, values: Tensor) -> Tensor:
        lowest = values.new_full((self.sizes.shape[0], values.shape[1]), -torch.inf)
        largest = lowest.scatter_reduce(0, self.row[:, None].expand_as(values), values, "amax")
        return torch.where(self.sizes[:, None] > 0, largest, 0)

    def packed(self, values: Tensor) -> Packed:
        """``values``, which has a row for each item, by real observation."""
        return Packed(values, self.start, self.sizes[: self.start.shape[0]])

    def within_sets(self, layer: Callable[[Tensor, Tensor], Tensor], values: Tensor) -> Tensor:
        """Apply ``layer([sets, width, F], present [sets, width])`` to ``[I, F]``.

        Sets of like size go through it together, so a large one pads no small one.
        """
        if self.is_padded:
            real = self.packed(values)
            place = torch.arange(self.width, device=values.device)
            present = place < real.count.clamp(min=1)[:, None]
            sets = values[:-1].unflatten(0, (real.start.shape[0], self.width))
            return pad(layer(sets, present).flatten(0, 1), (0, 0, 0, 1))
        results, places = [], []
        for rows, width in _by_size(self.sizes.cpu().numpy()):
            place = torch.arange(width, device=values.device)
            present = place < self.sizes[rows, None]
            index = torch.where(present, self.start[rows, None] + place, self.start[rows, None])
            sets = values.index_select(0, index.flatten()).unflatten(0, index.shape)
            results.append(layer(sets, present).flatten(0, 1))
            places.append(torch.where(present, index, len(values)).flatten())
        if not results:
            return layer(values[None], self.row[None] > 0)[0]
        order = torch.cat(places)
        slots = order.new_empty(len(values) + 1)
        slots[order] = torch.arange(len(order), device=order.device)
        return torch.cat(results).index_select(0, slots[:-1])


class Encoded(NamedTuple):
    """What an encoder has made of ``items``."""

    items: Items
    each: Tensor  #: ``[I, features]``
    whole: Tensor  #: for each real observation


def add_into(rows: int, index: Tensor, values: Tensor) -> Tensor:
    """``[rows, F]``, in which each of ``values`` is added to the row that ``index`` gives."""
    zeros = values.new_zeros(rows, values.shape[1])
    return zeros.scatter_add(0, index[:, None].expand_as(values), values)


def read_items(value: Any, is_graph: bool) -> Items:
    """From a ``Ragged`` or its padded form, with the numbers as they are stored."""
    return _of_cells(value, is_graph) if isinstance(value, Ragged) else _of_padded(value, is_graph)


def _of_cells(value: Ragged, is_graph: bool) -> Items:
    values, start, sizes = packed(value, ITEMS)
    edges, links = values.new_zeros(0, 0), start.new_zeros(2, 0)
    if is_graph:
        edges, ends = packed(value, EDGES).values, packed(value, LINKS)
        links = (ends.values + start.repeat_interleave(ends.count)[:, None]).T.contiguous()
    row, width = torch.repeat_interleave(sizes), max(1, int(sizes.max()))
    return Items(values, row, sizes, edges, links, start, tuple(value.shape), width, False)


def _of_padded(value: Any, is_graph: bool) -> Items:
    """One more item is added, which padded edges link to itself."""
    shape = tuple(value[f"{COUNT}{ITEMS}"].shape[:-1])
    (values, start, sizes), is_real = packed(value, ITEMS), _is_real(value, ITEMS)
    rows, last = start.shape[0], values.shape[0]
    row = torch.where(is_real, torch.arange(rows, device=start.device)[:, None], rows).flatten()
    row = torch.cat([row, row.new_full((1,), rows)])
    values = pad(torch.where(is_real.reshape(-1, 1), values, 0), (0, 0, 0, 1))
    sizes = torch.cat([sizes, (row == rows).sum()[None]])
    edges, links = values.new_zeros(0, 0), start.new_zeros(2, 0)
    if is_graph:
        is_edge = _is_real(value, LINKS)[..., None]
        ends = value[f"{PART}{LINKS}"].flatten(0, len(shape) - 1) + start[:, None, None]
        links = torch.where(is_edge, ends, last).flatten(0, 1).T
        edges = torch.where(is_edge.flatten(0, 1), packed(value, EDGES).values, 0)
    return Items(values, row, sizes, edges, links, start, shape, is_real.shape[1], True)


def _is_real(value: Any, part: int) -> Tensor:
    count = value[f"{COUNT}{part}"]
    width = value[f"{PART}{part}"].shape[count.ndim - 1]
    return torch.arange(width, device=count.device) < count.reshape(-1, 1)


def _by_size(sizes: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Groups of the sets that are not empty, each with its largest size."""
    groups, left = [], np.flatnonzero(sizes)
    while len(left):
        width = int(sizes[left].max())
        is_like = (2 * sizes[left] > width) | (len(left) * width**2 <= FEW_PAIRS)
        groups.append((left[is_like], width))
        left = left[~is_like]
    return groups
