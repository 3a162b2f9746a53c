"""A ``Sequence`` or a ``Graph``, as one entry whose value at each step is a ``Cell``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ppo_lightning.spaces.entry import Entry
from ppo_lightning.spaces.ragged import Cell, cells_of, cut
from ppo_lightning.spaces.reading import as_array, outside_choices, read_value, warn_of_rounding

#: A cell's parts. A set has only the first.
ITEMS, EDGES, LINKS = range(3)
#: Float32 holds every integer up to here.
LARGEST_CODE = 2**24


@dataclass(frozen=True, eq=False)
class SetEntry(Entry):
    """Any number of items, and in a graph, of edges between them. Its own shape is ``()``.

    A cell holds a row of float32 for each item and each edge, with their fields side by side, and
    each edge's two nodes.
    """

    fields: tuple[Entry, ...] = ()  #: of one item, or one node
    edge_fields: tuple[Entry, ...] | None = None  #: None unless it is a graph
    stacked: bool = True  #: whether each field comes as one array for all the items

    @property
    def is_graph(self) -> bool:
        return self.edge_fields is not None

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(object)

    @property
    def item_size(self) -> int:
        """How many numbers an encoder gets for an item. Choices are one-hot."""
        return _encoded_size(self.fields)

    @property
    def edge_size(self) -> int:
        return _encoded_size(self.edge_fields or ())

    @cached_property
    def empty(self) -> Cell:
        items = _table(self.fields, [], 0)
        if self.edge_fields is None:
            return Cell(items)
        return Cell(items, _table(self.edge_fields, [], 0), np.zeros((0, 2), np.int64))

    def read(self, value: Any) -> Cell:
        """A copy of what an environment gives. Raises ``ValueError``."""
        if self.edge_fields is None:
            return self.cell(_columns(self.fields, value, self.stacked))
        if not (isinstance(value, tuple) and len(value) == 3):
            raise ValueError(f"'{self.name}' must be a GraphInstance, and is {value!r:.60}")
        nodes, edges, links = value
        given = [] if edges is None else _columns(self.edge_fields, edges, True)
        return self.cell(_columns(self.fields, nodes, True), given, links)

    def warn_of_rounding(self, value: Any) -> None:
        """For a value that ``read`` has taken."""
        tables = [(self.fields, value, self.stacked)]
        if self.edge_fields is not None:
            tables = [(self.fields, value[ITEMS], True), (self.edge_fields, value[EDGES], True)]
        for fields, given, stacked in (table for table in tables if table[1] is not None):
            for field, column in zip(fields, _columns(fields, given, stacked), strict=True):
                warn_of_rounding(field, column, can_widen=False)

    def cell(
        self, columns: Sequence[np.ndarray], edges: Sequence[np.ndarray] = (), links: Any = None
    ) -> Cell:
        """From an array for each field, checked."""
        items = _table(self.fields, columns, len(columns[0]))
        if self.edge_fields is None:
            return Cell(items)
        links = self._links(links, len(items))
        given = len(edges[0]) if edges else 0
        if self.edge_fields and given != len(links):
            raise ValueError(
                f"'{self.name}' has {len(links)} edge_links, and features for {given} edges; give "
                "one row of each for every edge"
            )
        return Cell(items, _table(self.edge_fields, edges, len(links)), links)

    def to_arrays(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """Many steps as plain arrays: their items end to end, and how many each has."""
        parts = list(zip(*(cell.parts for cell in cells), strict=True))
        arrays = _by_field(self.fields, np.concatenate(parts[ITEMS]))
        arrays[f"{self.name}.count"] = np.array([len(items) for items in parts[ITEMS]])
        if self.edge_fields is not None:
            arrays |= _by_field(self.edge_fields, np.concatenate(parts[EDGES]))
            arrays[f"{self.name}.edge_links"] = np.concatenate(parts[LINKS])
            arrays[f"{self.name}.edge_count"] = np.array([len(links) for links in parts[LINKS]])
        return arrays

    def from_arrays(self, array: Callable[[str], np.ndarray]) -> np.ndarray:
        """The inverse, checked. Raises ``ValueError``."""

        def by_step(names: Sequence[str], counted_in: str) -> list[tuple[np.ndarray, ...]]:
            counts, columns = array(counted_in), [np.atleast_1d(array(name)) for name in names]
            is_counts = counts.ndim == 1 and counts.dtype.kind in "iu" and (counts >= 0).all()
            if not is_counts or any(len(column) != counts.sum() for column in columns):
                raise ValueError(f"'{counted_in}' must say how many rows of {names} each step has")
            return list(zip(*(cut(column, counts) for column in columns), strict=True))

        items = by_step([field.name for field in self.fields], f"{self.name}.count")
        if self.edge_fields is None:
            return cells_of([self.cell(own) for own in items])
        names = [*(field.name for field in self.edge_fields), f"{self.name}.edge_links"]
        pairs = zip(items, by_step(names, f"{self.name}.edge_count"), strict=True)
        return cells_of([self.cell(own, edges[:-1], edges[-1]) for own, edges in pairs])

    def _links(self, given: Any, nodes: int) -> np.ndarray:
        links = as_array(() if given is None else given)
        if not links.size:
            return self.empty.parts[LINKS]
        if links.ndim != 2 or links.shape[1] != 2 or links.dtype.kind not in "iu":
            raise ValueError(
                f"the edge_links of '{self.name}' are {links.dtype} of shape {list(links.shape)}; "
                "give integers of shape [edges, 2]"
            )
        if links.min() < 0 or links.max() >= nodes:
            edge = np.flatnonzero(((links < 0) | (links >= nodes)).any(1))[0]
            raise ValueError(
                f"edge {edge} of '{self.name}' links nodes {links[edge].tolist()}, and the graph "
                f"has {nodes} nodes; number them from 0, and drop the edges of a node that is gone"
            )
        return links.astype(np.int64)

    def __str__(self) -> str:
        items, edges = (", ".join(map(str, each or ())) for each in (self.fields, self.edge_fields))
        if self.is_graph:
            return f"{self.name}: Graph of ({items}) with edges ({edges})"
        return f"{self.name}: {'' if self.stacked else 'unstacked '}Sequence of ({items})"

    def to_plain(self) -> dict[str, Any]:
        edges = None if self.edge_fields is None else [e.to_plain() for e in self.edge_fields]
        fields = [field.to_plain() for field in self.fields]
        return super().to_plain() | {"fields": fields, "edges": edges, "stacked": self.stacked}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "SetEntry":
        fields, edges = plain["fields"], plain["edges"]
        return cls(
            **vars(Entry.from_plain(plain)),
            fields=tuple(map(Entry.from_plain, fields)),
            edge_fields=None if edges is None else tuple(map(Entry.from_plain, edges)),
            stacked=plain["stacked"],
        )


def _by_field(fields: Sequence[Entry], table: np.ndarray) -> dict[str, np.ndarray]:
    """A cell's table as an array for each field, of its declared shape and type."""
    ends = np.cumsum([field.size for field in fields])
    return {
        field.name: table[:, end - field.size : end].reshape(-1, *field.shape).astype(field.dtype)
        for field, end in zip(fields, ends, strict=True)
    }


def _encoded_size(fields: Sequence[Entry]) -> int:
    def width(field: Entry) -> int:
        return sum(1 if n == 2 else n for n in field.choices) if field.categorical else field.size

    return sum(map(width, fields))


def _picked(field: Entry, value: Any, stacked: bool) -> Any:
    if value is None or (isinstance(value, tuple | list) and not value):
        return value
    try:
        return field.pick(value) if stacked else [field.pick(item) for item in value]
    except (TypeError, LookupError):
        form = "each field as one array for all items" if stacked else "a list of whole items"
        raise ValueError(f"'{field.name}' is not in {value!r:.60}; give {form}") from None


def _columns(fields: Sequence[Entry], value: Any, stacked: bool) -> list[np.ndarray]:
    columns = []
    for field in fields:
        given = _picked(field, value, stacked)
        try:
            columns.append(as_array(given))
            len(columns[-1])
        except (TypeError, ValueError):
            raise ValueError(
                f"{given!r:.60} is not any number of ({field}); give one row for each item, or an "
                "empty array for none"
            ) from None
    return columns


def _table(fields: Sequence[Entry], columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    table, start = np.empty((rows, sum(field.size for field in fields)), np.float32), 0
    for field, column in zip(fields, columns, strict=False):
        if not (rows or len(column)):
            continue
        if column.dtype != field.dtype or column.shape != (rows, *field.shape):
            column = read_value(field, column, rows)
        if field.categorical and (outside := outside_choices(field, column)).any():
            raise ValueError(
                f"{column[outside][0]} is outside its space ({field}); declare a wider one"
            )
        own = table[:, start : start + field.size]
        own[:] = column.reshape(rows, field.size)
        if not np.isfinite(own).all():
            raise ValueError(f"'{field.name}' holds NaN or infinity; give finite numbers")
        start += field.size
    return table
