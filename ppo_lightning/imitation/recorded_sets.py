"""Recorded choices among items, and their masks, held to what was observed."""

from collections.abc import Mapping, Sequence

import numpy as np

from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import MASK, Arrays, Entry, PickEntry, Spaces, masks
from ppo_lightning.spaces.ragged import Cell, cells_of, cut
from ppo_lightning.storage.episodes import Stretch


def checked_masks(
    stretch: Stretch, spaces: Spaces, action: Arrays, mask_axes: Mapping[str, Sequence[str]]
) -> np.ndarray:
    """``[rows, mask_size]`` cells. It refuses an action that was not among those allowed."""
    entries = {entry.name: entry for entry in spaces.action if entry.categorical}
    given = stretch.mask if spaces.mask_source and stretch.mask is not None else {}
    given = dict(given) if isinstance(given, dict) else {next(iter(entries)): given}
    if unknown := {name.removesuffix(".shape") for name in given} - entries.keys():
        raise SettingError(
            f"{stretch.place} has masks for {sorted(unknown)}; name them after {list(entries)}"
        )
    chosen = {name: action[name] - entry.low.astype(np.int64) for name, entry in entries.items()}
    columns = []
    for name, entry in entries.items():
        counts = _counts(stretch, entry, len(chosen[name]), has_teams=len(spaces.teams) > 1)
        columns.append(_cells(stretch.place, name, given, counts))
        for row, cell in enumerate(columns[-1]):
            earlier = [chosen[each][row] for each in mask_axes.get(name, ())]
            flags = masks.flags_after(cell, earlier, counts[row])
            offsets = np.cumsum([0, *entry.choices[:-1]]) + chosen[name][row].ravel()
            if offsets.min() < 0 or offsets.max() >= len(flags) or not flags[offsets].all():
                raise SettingError(
                    f"{stretch.place}, row {row}: '{name}' is {action[name][row]}, which is not "
                    f"among that row's {flags.sum()} allowed choices of {counts[row]}; keep each "
                    "action in the row of the observation and the mask that it followed"
                )
    return np.stack(columns, 1)


def _counts(stretch: Stretch, entry: Entry, rows: int, has_teams: bool) -> np.ndarray:
    if not isinstance(entry, PickEntry):
        return np.full(rows, sum(entry.choices))
    # Another team's row has no items, and an action of 0 that does not count.
    counts = np.array([len(cell.parts[0]) for cell in stretch.observation[entry.of]])
    return counts.clip(min=int(has_teams))


def _cells(place: str, name: str, given: Arrays, counts: np.ndarray) -> np.ndarray:
    if name not in given:
        return np.full(len(counts), masks.ALLOW_ALL)
    shapes = [row[row > 0].astype(np.int64) for row in given.get(f"{name}.shape", counts[:, None])]
    sizes, flags = np.array([row.prod() if row.size else 0 for row in shapes]), given[name].ravel()
    ends = zip(shapes, counts, strict=False)
    fits = len(shapes) == len(counts) and all(row[-1] == n for row, n in ends if row.size)
    if not fits or sizes.sum() != flags.size:
        raise SettingError(
            f"{place}: '{MASK}/{name}' has {flags.size} flags, which do not fit the choices of its "
            f"{len(counts)} rows; lay the steps' masks end to end, and give any further axes in "
            f"'{MASK}/{name}.shape'"
        )
    pairs = zip(cut(flags.astype(bool), sizes), shapes, strict=True)
    return cells_of([Cell(*pair) for pair in pairs])
