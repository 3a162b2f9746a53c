"""An exported file's inputs: plain tensors, with sets and graphs padded along a free axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppo_lightning.spaces import MASK, Entry, PickEntry, SetEntry, Spaces
from ppo_lightning.spaces.ragged import COUNT, PART
from ppo_lightning.spaces.tensors import as_stored

#: The example's size along each kind of free axis. One of size 1 would be taken as fixed.
EXAMPLE = {"batch": 2, "items": 3, "edges": 5}
#: A free axis is given by its name, which starts with its kind.
Shape = Sequence[int | str]


class ProgramInputs:
    """``mask_axes`` is the agent's."""

    def __init__(
        self, spaces: Spaces, observed: Sequence[Entry], mask_axes: Mapping[str, Sequence[str]]
    ) -> None:
        self.spaces, self.observed = spaces, observed
        self.example: dict[str, Tensor] = {}
        self.free_axes: dict[str, dict[int, str]] = {}
        self.mask_names: list[str] = []
        for entry in observed:
            if isinstance(entry, SetEntry):
                self._add_set(entry)
            else:
                wide = entry.origin is not None
                self.add(entry.name, entry.shape, torch.float64 if wide else entry.stored_type)
        if spaces.mask_source and spaces.ragged_masks:
            self._add_masks(mask_axes)
        elif spaces.mask_source:
            self.add(MASK, [spaces.mask_size], torch.bool)

    def add(self, name: str, shape: Shape, dtype: torch.dtype) -> None:
        shape = ["batch", *shape]
        sides = [EXAMPLE[side[:5]] if isinstance(side, str) else side for side in shape]
        self.example[name] = torch.ones(sides, dtype=dtype)
        self.free_axes[name] = {at: side for at, side in enumerate(shape) if isinstance(side, str)}

    def observation(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return {
            e.name: _set(e, inputs) if isinstance(e, SetEntry) else as_stored(e, inputs[e.name])
            for e in self.observed
        }

    def mask(self, inputs: Mapping[str, Tensor]) -> Any:
        if self.mask_names:
            return [_mask(inputs[name]) for name in self.mask_names]
        return inputs[MASK] if self.spaces.mask_source else None

    def _axis(self, kind: str, name: str) -> str:
        return f"{kind}_{[entry.name for entry in self.spaces.sets].index(name)}"

    def _add_set(self, entry: SetEntry) -> None:
        items, edges = (self._axis(kind, entry.name) for kind in ("items", "edges"))
        for axis, fields in ((items, entry.fields), (edges, entry.edge_fields or ())):
            for field in fields:
                self.add(field.name, [axis, *field.shape], field.stored_type)
        self.add(f"{entry.name}.count", [], torch.long)
        if entry.is_graph:
            self.add(f"{entry.name}.edge_links", [edges, 2], torch.long)
            self.add(f"{entry.name}.edge_count", [], torch.long)

    def _add_masks(self, mask_axes: Mapping[str, Sequence[str]]) -> None:
        discrete = [entry for entry in self.spaces.action if entry.categorical]
        sides: dict[str, int | str] = {
            e.name: self._axis("items", e.of) if isinstance(e, PickEntry) else sum(e.choices)
            for e in discrete
        }
        for entry in discrete:
            self.mask_names.append(f"{MASK}/{entry.name}" if entry.path else MASK)
            axes = [*mask_axes.get(entry.name, ()), entry.name]
            self.add(self.mask_names[-1], [sides[name] for name in axes], torch.bool)


def _set(entry: SetEntry, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def table(fields: Sequence[Entry]) -> Tensor:
        columns = [_longer(inputs[field.name].float()) for field in fields]
        return torch.cat([column[..., None].flatten(2) for column in columns], 2)

    parts = [(table(entry.fields), inputs[f"{entry.name}.count"])]
    if entry.is_graph:
        links = _longer(inputs[f"{entry.name}.edge_links"])
        edges = table(entry.edge_fields) if entry.edge_fields else links.float()
        parts += [(each, inputs[f"{entry.name}.edge_count"]) for each in (edges, links)]
    return _padded(parts)


def _longer(values: Tensor) -> Tensor:
    """By one place, since runtimes trip over an axis of size 0."""
    return pad(values, (*(0, 0) * (values.ndim - 2), 0, 1))


def _mask(flags: Tensor) -> dict[str, Tensor]:
    ones, flat = torch.ones(flags.shape[0], dtype=torch.long), flags.flatten(1)
    shape = torch.stack([ones * side for side in flags.shape[1:]], 1)
    return _padded([(flat, ones * flat.shape[1]), (shape, ones * shape.shape[1])])


def _padded(parts: Sequence[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    found = {}
    for number, (values, count) in enumerate(parts):
        found[f"{PART}{number}"], found[f"{COUNT}{number}"] = values, count[:, None]
    return found
