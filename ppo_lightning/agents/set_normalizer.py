"""A set's or a graph's numbers as networks want them. Statistics are over items, not steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppo_lightning.agents.encoders import OneHot
from ppo_lightning.agents.items import Items, read_items
from ppo_lightning.agents.normalizer import LIMIT
from ppo_lightning.runtime.moments import RunningMoments
from ppo_lightning.spaces import Entry, SetEntry
from ppo_lightning.spaces.ragged import Ragged, cells_of


class SetNormalizer(nn.Module):
    categorical = False

    def __init__(self, entry: SetEntry, standardize: bool) -> None:
        super().__init__()
        self.entry, self.is_graph, self.has_statistics = entry, entry.is_graph, standardize
        self.items = _Fields(entry.fields, standardize)
        self.edges = _Fields(entry.edge_fields or (), standardize)

    def forward(self, value: Any) -> Items:
        stored = read_items(value, self.is_graph)
        values, edges = self.items(stored.values), self.edges(stored.edges)
        return Items(values, stored.row, stored.sizes, edges, *stored[4:])

    def update(self, values: Ragged) -> None:
        # A process that has no step still takes part in the pooling.
        stored = read_items(Ragged.of(cells_of([*values.cells, self.entry.empty])), self.is_graph)
        self.items.update(stored.values)
        self.edges.update(stored.edges)


class _Fields(nn.Module):
    """Standardises each ``Box`` among a table's fields, and makes each choice one-hot."""

    def __init__(self, fields: Sequence[Entry], standardize: bool) -> None:
        super().__init__()
        self.sizes = [field.size for field in fields]
        self.layers: Any = nn.ModuleList(_layer(field, standardize) for field in fields)

    def forward(self, table: Tensor) -> Tensor:
        if not self.sizes:
            return table[:, :0]
        columns = []
        for layer, values in zip(self.layers, table.split(self.sizes, 1), strict=True):
            if isinstance(layer, RunningMoments):
                columns.append(((values - layer.mean) / layer.std).clamp(-LIMIT, LIMIT))
            else:
                columns.append(layer(values))
        return torch.cat(columns, 1)

    def update(self, table: Tensor) -> None:
        for layer, values in zip(self.layers, table.split(self.sizes, 1), strict=True):
            if isinstance(layer, RunningMoments):
                layer.update(values)


def _layer(field: Entry, standardize: bool) -> nn.Module:
    if not field.categorical:
        return RunningMoments([field.size], any_scale=True) if standardize else nn.Identity()
    one_hot = OneHot()
    one_hot.build(field)
    return one_hot
