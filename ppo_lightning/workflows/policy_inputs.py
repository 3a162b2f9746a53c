"""What a loaded policy is given, checked and made into tensors with a row for each observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.spaces import MASK, Entry, SetEntry, Spaces
from ppo_lightning.spaces.ragged import Ragged, cells_of
from ppo_lightning.spaces.reading import as_array, outside_choices, read_value, reader
from ppo_lightning.spaces.tensors import each, read_mask

Inputs = Mapping[str, Tensor]


def one(entry: Entry, observation: Any) -> Tensor:
    try:
        value = np.array(reader(entry)(observation), entry.stored_dtype)
    except (LookupError, TypeError, ValueError) as error:
        raise SettingError(
            f"predict takes one observation that holds ({entry}): {first_line(error)}"
        ) from error
    return _checked(entry, value[None])


def rows(entry: Entry, observations: Any) -> Tensor:
    try:
        listed = isinstance(observations, list)
        if isinstance(entry, SetEntry):  # a vector environment gives a tuple of them
            sets = [*map(entry.pick, observations)] if listed else entry.pick(observations)
            if not (isinstance(sets, list | tuple) and sets):
                raise ValueError("give a list of observations")
            return Ragged.of(cells_of([entry.read(own) for own in sets]))
        given = as_array([*map(entry.pick, observations)] if listed else entry.pick(observations))
        if not len(given):
            raise ValueError("there are none")
        values = read_value(entry, given, rows=len(given))
    except (LookupError, TypeError, ValueError) as error:
        raise SettingError(
            f"predict_batch takes rows of observations that hold ({entry}): {first_line(error)}"
        ) from error
    values = values if entry.origin is None else values - entry.origin
    return _checked(entry, np.array(values, entry.stored_dtype))


def _checked(entry: Entry, values: np.ndarray) -> Tensor:
    if isinstance(entry, SetEntry):  # which reading has checked
        return Ragged.of(values)
    if not np.isfinite(values).all():
        raise SettingError(f"'{entry.name}' holds NaN or infinity; give finite numbers")
    if entry.categorical and (outside := outside_choices(entry, values)).any():
        value = values[np.argwhere(outside)[0, 0]]
        raise SettingError(
            f"{value.tolist()} is outside the observation's space ({entry}); give one of its values"
        )
    return torch.from_numpy(values)


def mask(spaces: Spaces, observation: Any, given: Any, inputs: Inputs) -> Tensor | None:
    given = _find_mask(spaces, observation, given)
    if spaces.ragged_masks:
        return _cells(spaces, [given], inputs)
    return None if given is None else _allowing(spaces, spaces.flatten_mask(given)[None])


def masks(spaces: Spaces, observations: Any, given: Any, inputs: Inputs) -> Tensor | None:
    count = len(next(iter(inputs.values())))
    if given is None and isinstance(observations, list) and spaces.mask_source == "observation":
        given = [_find_mask(spaces, observation, None) for observation in observations]
    given = _find_mask(spaces, observations, given)
    if given is None:
        return _cells(spaces, [None] * count, inputs) if spaces.ragged_masks else None
    if spaces.ragged_masks and isinstance(given, Mapping):
        given = [each(lambda flags, row=row: flags[row], given) for row in range(count)]
    elif isinstance(given, Mapping | tuple) and not spaces.ragged_masks:
        given = read_mask(spaces, given, count)
    if len(given) != count:
        raise SettingError(
            f"action_mask has {len(given)} rows, and the observations have {count}; "
            "give one for each"
        )
    if spaces.ragged_masks:
        return _cells(spaces, given, inputs)
    return _allowing(spaces, np.stack([spaces.flatten_mask(row) for row in given]))


def _cells(spaces: Spaces, given: Any, inputs: Inputs) -> Tensor:
    sets = {name: values.cells for name, values in inputs.items() if isinstance(values, Ragged)}
    found = [
        spaces.mask_cells(own, {name: cells[row] for name, cells in sets.items()})
        for row, own in enumerate(given)
    ]
    return Ragged.of(np.stack(found))


def _find_mask(spaces: Spaces, observation: Any, given: Any) -> Any:
    if given is None and spaces.mask_source == "observation" and MASK in observation:
        given = observation[MASK]
    if given is None and spaces.mask_source:
        raise SettingError("this policy was trained with action masks; pass predict an action_mask")
    if given is not None and not spaces.mask_size:
        raise SettingError(
            "this policy has no discrete action that a mask could apply to; leave out action_mask"
        )
    return given


def _allowing(spaces: Spaces, flat: np.ndarray) -> Tensor:
    if spaces.empty_action_choices(flat).size:
        raise SettingError("action_mask allows no action; allow at least one in each row")
    return torch.from_numpy(flat)
