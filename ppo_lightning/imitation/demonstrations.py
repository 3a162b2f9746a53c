"""Recorded episodes, held to an environment's spaces and made into the batch's keys."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from tensordict import TensorDict

from ppo_lightning.batch import pack
from ppo_lightning.errors import SettingError
from ppo_lightning.imitation.recorded_sets import checked_masks
from ppo_lightning.spaces import MASK, Arrays, Entry, PickEntry, SetEntry, Spaces
from ppo_lightning.spaces.ragged import Ragged
from ppo_lightning.storage.episodes import STARTS, Stretch, read_episodes

#: How far outside its bounds rounding may have put an action.
ROUNDING = 1e-5
MaskAxes = Mapping[str, Sequence[str]]


def read_demonstrations(
    sources: Sequence[str], spaces: Spaces, in_order: bool, mask_axes: MaskAxes | None = None
) -> TensorDict:
    """``observation``, ``action`` as it was sent, ``is_init`` and any mask, for each step."""
    stretches = (stretch for source in sources for stretch in read_episodes(source, spaces))
    parts = [_steps(stretch, spaces, in_order, mask_axes or {}) for stretch in stretches]
    if not parts:
        raise SettingError(f"{list(sources)} holds no episode; record some with evaluate --record")
    return torch.cat(parts)


def _steps(stretch: Stretch, spaces: Spaces, in_order: bool, mask_axes: MaskAxes) -> TensorDict:
    place, rows = stretch.place, len(np.atleast_1d(stretch.action[spaces.action[0].name]))
    if not rows:
        raise SettingError(f"{place} has no step; leave it out, or record it again")
    observation: dict[str, torch.Tensor] = {}
    action = {}
    for entry in spaces.observation:
        if isinstance(entry, SetEntry):
            cells = stretch.observation[entry.name]
            _rows(place, f"{entry.name}.count", np.zeros(len(cells)), rows, ())
            observation[entry.name] = Ragged.of(cells)
            continue
        values = _fitted(place, entry, stretch.observation[entry.name], rows, entry.categorical)
        values = values if entry.origin is None else values - entry.origin
        observation[entry.name] = torch.from_numpy(values.astype(entry.stored_dtype))
    for entry in spaces.action:
        bounded = not isinstance(entry, PickEntry)
        values = _fitted(place, entry, stretch.action[entry.name], rows, bounded)
        action[entry.name] = torch.from_numpy(values.astype(entry.stored_dtype))
    steps = TensorDict({"is_init": torch.from_numpy(_starts(stretch, rows, in_order))}, [rows])
    steps["observation"] = pack(observation, "observation", [rows])
    steps["action"] = pack(action, "action", [rows])
    taken = {name: values.numpy() for name, values in action.items()}
    if spaces.ragged_masks:
        allowed = checked_masks(stretch, spaces, taken, mask_axes)
        return steps.set(MASK, Ragged.of(allowed)) if spaces.mask_source else steps
    if spaces.mask_source:
        steps[MASK] = torch.from_numpy(_mask(stretch, spaces, taken, rows))
    return steps


def _fitted(place: str, entry: Entry, values: np.ndarray, rows: int, bounded: bool) -> np.ndarray:
    """Environments often observe outside a ``Box``, so only choices and actions are ``bounded``."""
    values = _rows(place, entry.name, values, rows, entry.shape)
    wrong = ~np.isfinite(values)
    if entry.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            wrong |= values.astype(entry.dtype) != values
    if bounded:
        slack = ROUNDING * np.maximum(1, np.abs(values)) if entry.dtype.kind == "f" else 0
        with np.errstate(invalid="ignore"):
            wrong |= (values + slack < entry.low) | (values - slack > entry.high)
    for row, *element in np.argwhere(wrong)[:1]:
        low, high = entry.low[tuple(element)], entry.high[tuple(element)]
        raise SettingError(
            f"{place}, row {row}: '{entry.name}' holds {values[(row, *element)]}, and its space "
            f"has {entry.dtype} from {low} to {high}; correct or remove that row"
        )
    return values


def _rows(place: str, name: str, values: np.ndarray, rows: int, shape: Sequence[int]) -> np.ndarray:
    values = np.atleast_1d(values)
    if values.dtype.kind not in "biuf":
        raise SettingError(
            f"{place}, row 0: '{name}' holds {values.dtype}, and not numbers; convert it"
        )
    if [side for side in values.shape[1:] if side != 1] != [side for side in shape if side != 1]:
        raise SettingError(
            f"{place}, row 0: '{name}' has shape {list(values.shape[1:])}, and needs "
            f"{list(shape)}; reshape it, or record it with this run's wrappers"
        )
    if len(values) != rows:
        raise SettingError(
            f"{place}, row {min(rows, len(values))}: '{name}' has {len(values)} rows, and the "
            f"actions have {rows}; keep one for each step, with no final observation"
        )
    return values.reshape(rows, *shape)


def _starts(stretch: Stretch, rows: int, needed: bool) -> np.ndarray:
    if needed and not stretch.boundaries:
        raise SettingError(
            f"{stretch.place} does not say where episodes end, which an agent with memory needs; "
            "add 'terminations' and 'truncations'"
        )
    starts = np.arange(rows) == 0
    for key, values in stretch.boundaries.items():
        flags = _rows(stretch.place, key, values, rows, ()).astype(bool)
        starts |= flags if key == STARTS else np.roll(flags, 1)
    return starts


def _mask(stretch: Stretch, spaces: Spaces, action: Arrays, rows: int) -> np.ndarray:
    """With none recorded, every action counts as allowed."""
    if stretch.mask is None:
        return np.ones((rows, spaces.mask_size), bool)
    flat = stretch.mask
    if isinstance(flat, dict):
        flat = _joined(stretch.place, spaces, flat, rows)
    mask = _rows(stretch.place, MASK, flat, rows, [spaces.mask_size]).astype(bool)
    first = 0
    for entry in (entry for entry in spaces.action if entry.categorical):
        offsets = first + np.cumsum([0, *entry.choices[:-1]])
        flags = (action[entry.name] - entry.low.astype(np.int64)).reshape(rows, -1) + offsets
        for row in np.flatnonzero(~np.take_along_axis(mask, flags, 1).all(1))[:1]:
            raise SettingError(
                f"{stretch.place}, row {row}: '{entry.name}' is {action[entry.name][row]}, which "
                "that row's mask forbids; keep each mask in the row of the action that it limited"
            )
        first += sum(entry.choices)
    return mask


def _joined(place: str, spaces: Spaces, masks: Arrays, rows: int) -> np.ndarray:
    """Masks by entry name, as one. A ``MultiDiscrete`` may have one for each element."""
    unread, parts = dict(masks), []
    for entry in (entry for entry in spaces.action if entry.categorical):
        prefix = f"{entry.name}/" if entry.path else ""
        by_element = {f"{prefix}{at}": size for at, size in enumerate(entry.choices)}
        sizes = (
            by_element if by_element.keys() & unread.keys() else {entry.name: sum(entry.choices)}
        )
        for name, size in sizes.items():
            flags = np.atleast_1d(unread.pop(name, np.ones((rows, size), bool)))
            parts.append(
                _rows(place, f"{MASK}/{name}", flags.reshape(len(flags), -1), rows, [size])
            )
    if unread:
        names = [entry.name for entry in spaces.action if entry.categorical]
        raise SettingError(f"{place} has masks for {list(unread)}; name them after {names}")
    return np.concatenate(parts, 1)
