"""``reading`` for a simulator's batches of tensors, with no value read back from their device."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ppo_lightning.spaces.entry import Entry
from ppo_lightning.spaces.nested import Spaces
from ppo_lightning.spaces.reading import as_array, fitting_shape, warn_of_rounding

Tensors = dict[str, Tensor]


def each(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function to the matching leaves of nested dicts and tuples."""
    if isinstance(first, Mapping | TensorDictBase):
        return {
            key: each(function, part, *[other[key] for other in others])
            for key, part in first.items()
        }
    if isinstance(first, tuple):
        return tuple(each(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def along_time(steps: list[Any]) -> Any:
    """Steps that each hold ``[B, ...]``, as one that holds ``[B, T, ...]``."""
    return each(lambda *values: torch.stack(values, 1), *steps)


def choose(rows: Tensor, these: Any, others: Any) -> Any:
    """``these`` in the rows that are True, and ``others`` in the rest."""

    def where(this: Tensor, other: Tensor) -> Tensor:
        return torch.where(rows.reshape(-1, *[1] * (this.ndim - 1)), this, other)

    return each(where, these, others)


def as_tensor(value: Any) -> Tensor:
    """A copy, since a simulator may write its next step into the same memory."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return torch.from_numpy(np.array(as_array(value), order="C"))


def per_row(name: str, value: Any, rows: int, dtype: torch.dtype) -> Tensor:
    tensor = as_tensor(value)
    if tensor.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have shape [{rows}], and has {list(tensor.shape)}")
    return tensor.reshape(rows).to(dtype)


def read_observation(spaces: Spaces, observation: Any, rows: int) -> Tensors:
    return {
        entry.name: read_entry(entry, entry.pick(observation), rows) for entry in spaces.observation
    }


def read_entry(entry: Entry, value: Any, rows: int) -> Tensor:
    tensor = as_tensor(value)
    if tensor.shape != (rows, *entry.shape):
        tensor = tensor.reshape(fitting_shape(entry, tensor.shape, rows))
    stored = entry.stored_type
    if (stored == torch.uint8 and tensor.dtype not in (stored, torch.bool)) or (
        entry.categorical and tensor.is_floating_point()
    ):
        raise ValueError(f"{tensor.dtype} does not fit ({entry}); convert it to {stored}")
    return as_stored(entry, tensor)


def as_stored(entry: Entry, value: Tensor) -> Tensor:
    """``[..., *entry.shape]`` as the batch holds it."""
    if entry.origin is not None:
        value = value - torch.as_tensor(entry.origin, device=value.device)
    return value.to(entry.stored_type)


def read_mask(spaces: Spaces, mask: Any, rows: int) -> Tensor:
    """Flags ``[rows, mask_size]``, from a batched mask that is flat or nests as the actions do."""
    if isinstance(mask, np.ndarray) and mask.dtype == object:  # one mask for each row
        return torch.from_numpy(np.stack([spaces.flatten_mask(own) for own in mask]))
    parts = _flags(spaces, mask, spaces.action_layout, rows)
    some = next(part for part in parts if isinstance(part, Tensor))
    flags = [part if isinstance(part, Tensor) else some.new_ones(rows, part) for part in parts]
    return torch.cat(flags, 1)


def _flags(spaces: Spaces, mask: Any, layout: Any, rows: int) -> list[Tensor | int]:
    """In the entries' order. A number stands for that many choices that are not masked."""
    if isinstance(layout, dict) and (mask is None or isinstance(mask, Mapping)):
        pairs = [((mask or {}).get(key), inner) for key, inner in layout.items()]
    elif isinstance(layout, tuple) and (mask is None or isinstance(mask, tuple)):
        pairs = list(zip(mask or [None] * len(layout), layout, strict=True))
    elif isinstance(mask, tuple):
        pairs = [(part, layout) for part in mask]
    elif mask is None:
        return [sum(sum(e.choices) for e in spaces.action if e.categorical and e.name == layout)]
    else:
        return [as_tensor(mask).reshape(rows, -1).bool()]
    return [flags for part, inner in pairs for flags in _flags(spaces, part, inner, rows)]


def check_first(spaces: Spaces, observation: Any, mask: Any) -> None:
    """The checks that have to read values, made once, on the first row."""
    for entry in spaces.observation:
        warn_of_rounding(entry, as_array(entry.pick(observation)[:1]))
    if mask is not None:
        spaces.flatten_mask(each(lambda flags: flags[0], _without_marks(mask)))


def _without_marks(mask: Any) -> Any:
    """Gymnasium puts ``_key`` beside each key of a batched ``info``."""
    if not isinstance(mask, Mapping):
        return mask
    marks = {f"_{key}" for key in mask}
    return {key: _without_marks(part) for key, part in mask.items() if key not in marks}


def nest_actions(spaces: Spaces, actions: Tensors) -> Any:
    """As a simulator takes them: nested as its space is, and of the space's types."""
    typed: Any = {entry.name: actions[entry.name].to(entry.type) for entry in spaces.action}
    return spaces.nest_action(typed, slice(None))


def bare(entries: Mapping[str, Any]) -> Any:
    """An observation as the batch holds it."""
    return entries["observation"] if list(entries) == ["observation"] else entries
