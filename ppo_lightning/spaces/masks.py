"""Masks that have no one size: over items, or with an axis for each earlier choice.

Such a mask has a ``Cell`` for each discrete action entry, with the flags in a row and their shape.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.errors import SettingError
from ppo_lightning.spaces.entry import Entry
from ppo_lightning.spaces.pick import PickEntry
from ppo_lightning.spaces.ragged import Cell, Ragged, packed
from ppo_lightning.spaces.reading import as_array

FLAGS, SHAPE = range(2)
ALLOW_ALL = Cell(np.zeros(0, bool), np.zeros(0, np.int64))


def choices_now(entry: Entry, observation: Mapping[str, Cell]) -> int:
    if not isinstance(entry, PickEntry):
        return sum(entry.choices)
    count = len(observation[entry.of].parts[0])
    if not count:
        raise SettingError(
            f"the action '{entry.name}' has nothing to pick, since '{entry.of}' is empty; end the "
            "episode first, or add an item that stands for waiting"
        )
    return count


def mask_cell(entry: Entry, flags: np.ndarray | None, choices: int) -> Cell:
    if flags is None:
        return ALLOW_ALL
    shape = (choices,) if flags.size == choices else flags.shape
    if shape[-1:] != (choices,):
        own = f"item of '{entry.of}'" if isinstance(entry, PickEntry) else "choice"
        raise SettingError(
            f"the mask of '{entry.name}' has shape {list(flags.shape)}, and there are {choices} to "
            f"choose from; give one flag for each {own}, along the last axis"
        )
    if not flags.any() or (len(shape) == 1 and leaves_no_choice(entry, flags.ravel())):
        raise SettingError(
            f"the mask of '{entry.name}' leaves nothing to pick; an episode that has not ended "
            "needs one allowed action"
        )
    return Cell(flags.flatten(), np.array(shape, np.int64))


def leaves_no_choice(entry: Entry, flags: np.ndarray) -> bool:
    if entry.size == 1:
        return not flags.any()
    return not np.logical_or.reduceat(flags, np.cumsum([0, *entry.choices[:-1]])).all()


def has_axes(entry: Entry, given: Any) -> bool:
    """Whether an entry's own mask holds several, one for each earlier choice."""
    try:
        flags = as_array(given)
    except ValueError:  # one array for each element, of unlike lengths
        return False
    choices = sum(entry.choices)
    return flags.ndim > 1 and flags.shape[-1] == choices and flags.size > choices


def columns(mask: Any, which: int | slice) -> Any:
    """``mask[..., which]``, also for the padded form, and for a list of each entry's."""
    if isinstance(mask, list):
        return mask[which]
    if isinstance(mask, Tensor):
        return mask[..., which]
    return {key: values[..., which, :] for key, values in mask.items()}


def allowed_after(mask: Any, earlier: Sequence[Tensor], width: int) -> Tensor:
    """``[N, width]``: one entry's flags, given ``[N]`` of each earlier discrete choice."""
    flags, shape = packed(mask, FLAGS), packed(mask, SHAPE)
    sides, row = shape.spread(len(earlier) + 1, 1), torch.zeros_like(flags.start)
    for axis, choice in enumerate(earlier):
        row = row * sides[:, axis] + torch.minimum(choice, sides[:, axis] - 1)
    first = torch.where(shape.count > 1, row * sides[:, -1], 0)
    return flags.at(first[:, None] + torch.arange(width, device=first.device), True)


def flags_after(cell: Cell, earlier: Sequence[int], choices: int) -> np.ndarray:
    """As ``allowed_after``, for one step."""
    flags, shape = cell.parts
    if len(shape) < 2:
        return flags if len(shape) else np.ones(choices, bool)
    if len(shape) != len(earlier) + 1:
        raise SettingError(
            f"a mask has shape {shape.tolist()}, and {len(earlier)} discrete entries are drawn "
            "before its own; name one for each leading axis in the agent's action_order"
        )
    index = tuple(min(choice, side - 1) for choice, side in zip(earlier, shape, strict=False))
    return flags.reshape(shape)[index]


def require_fitting(
    entry: Entry, mask: Ragged, earlier: Mapping[str, tuple[Tensor, Tensor]]
) -> None:
    """``earlier`` has each earlier discrete entry's ``[N]`` choices, and of how many they were."""
    made = [(choice.tolist(), count.tolist()) for choice, count in earlier.values()]
    for row, cell in enumerate(mask.cells.flat):
        if len(cell.parts[SHAPE]) < 2:
            continue
        shape = cell.parts[SHAPE].tolist()
        wanted = [counts[row] for _, counts in made]
        pairs = list(zip(shape, wanted, strict=False))
        if len(shape) != len(wanted) + 1 or any(side not in (1, count) for side, count in pairs):
            raise SettingError(
                f"the mask of '{entry.name}' has shape {shape}, and needs {[*wanted, shape[-1]]}, "
                f"since the discrete entries drawn before it are {list(earlier)}; name one in the "
                "agent's action_order for each leading axis, in the order of those axes"
            )
        chosen = [choices[row] for choices, _ in made]
        if leaves_no_choice(entry, flags_after(cell, chosen, shape[-1])):
            raise SettingError(
                f"the mask of '{entry.name}' leaves nothing to pick after "
                f"{dict(zip(earlier, chosen, strict=True))}; forbid that choice in its own mask"
            )
