"""From what an environment gives to what its space declared, losing nothing on the way."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ppo_lightning.errors import warn
from ppo_lightning.spaces.entry import Entry

DTYPES = [np.dtype(code) for code in "?bBhHiIlLqQefd"]
#: Float32 keeps under 12 bits of a number's changes if they are this much smaller than it is.
FAINT = 2.0**-12
#: From here on, float32 cannot tell steps of a tenth apart.
HUGE = 2.0**20
PROBES = 8


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if hasattr(value, "__cuda_array_interface__"):  # CuPy refuses to copy unless it is asked
        return as_array(torch.as_tensor(value))
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return np.array([as_array(part) for part in value])
    return np.asarray(value)


def read_value(entry: Entry, value: Any, rows: int | None = None) -> np.ndarray:
    """An entry's value, or rows of them, as an array of its shape. Raises ``ValueError``."""
    if value is None:
        raise ValueError(f"None does not fit ({entry}); only a terminated step may give None")
    array = as_array(value)
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{value!r:.60} is not real numbers, as ({entry}) is; convert it")
    array = array.reshape(fitting_shape(entry, array.shape, rows))
    if entry.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            changed = array.astype(entry.dtype) != array
        if changed.any():
            raise ValueError(
                f"{array[changed][0]} does not fit ({entry}), whose type is {entry.dtype}; "
                "convert the value, or declare a Box of floats"
            )
    return array


def fitting_shape(entry: Entry, given: Sequence[int], rows: int | None) -> tuple[int, ...]:
    """The declared shape, from which the given one may differ only in sides of 1."""
    shape = entry.shape if rows is None else (rows, *entry.shape)
    if [side for side in given if side != 1] != [side for side in shape if side != 1]:
        declared = f"({entry})" if rows is None else f"{rows} rows of ({entry})"
        raise ValueError(
            f"shape {list(given)} does not fit {declared}; reshape it, or declare that shape"
        )
    return shape


def reader(entry: Entry) -> Callable[[Any], Any]:
    """From an observation to the entry's stored value, and quick where that is as declared."""
    if own := getattr(entry, "read", None):  # a set or a graph
        return lambda observation: own(entry.pick(observation))
    shape, origin, nested = entry.shape, entry.origin, bool(entry.path)
    floats = entry.dtype.kind == "f"
    fitting = {dtype for dtype in DTYPES if floats or np.can_cast(dtype, entry.dtype)}
    # A choice's range is checked for the whole rollout at once.
    scalars = (int, np.int64) if entry.categorical and not shape else ()

    def read(observation: Any) -> Any:
        value = entry.pick(observation) if nested else observation
        if type(value) is np.ndarray:
            if value.shape != shape or value.dtype not in fitting:
                value = read_value(entry, value)
        elif type(value) not in scalars:
            value = read_value(entry, value)
        return value if origin is None else value - origin

    return read


def read_reward(reward: Any) -> float:
    try:
        return float(reward)
    except (TypeError, ValueError):
        array = as_array(reward)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise ValueError(
                f"the reward must be one number, and is {reward!r:.60}; sum its parts, or report "
                "them in info as signals"
            ) from None
        return float(array.item())


def outside_choices(entry: Entry, values: np.ndarray) -> np.ndarray:
    return (values < entry.low) | (values > entry.high)


def is_wide(entry: Entry) -> bool:
    """Whether its type holds digits that float32 does not."""
    return not entry.categorical and not np.can_cast(entry.dtype, np.float32)


def with_origin(
    entry: Entry, first_observation: Callable[[int], Any], batched: bool = False
) -> Entry:
    """With an origin for each number that is large and differs little between episodes' starts."""

    def start(seed: int) -> np.ndarray:
        value = entry.pick(first_observation(seed))
        return read_value(entry, value[0] if batched else value).astype(np.float64)

    if not is_wide(entry):
        return entry
    first = start(0)
    with np.errstate(all="ignore"):
        size = np.abs(first)
        narrow = entry.high.astype(np.float64) - entry.low < size * FAINT
        large = size >= 1024
        if large.any():
            spread = np.ptp([first, *map(start, range(1, PROBES))], axis=0)
            narrow |= large & (spread < size * FAINT) & ((spread > 0) | (size >= HUGE))
    narrow &= np.isfinite(first) & (entry.low != entry.high)
    return replace(entry, origin=np.where(narrow, first, 0)) if narrow.any() else entry


def warn_of_rounding(entry: Entry, value: np.ndarray, can_widen: bool = True) -> None:
    """Where a value has more digits than its space declares, and some before the point are lost."""
    if entry.categorical or entry.origin is not None:
        return
    with np.errstate(all="ignore"):
        error = np.abs(value.astype(np.float32).astype(np.float64) - value)
    for number in value[(error > 0.1) & (np.abs(value) < 2.0**63)][:1]:
        warn(
            f"'{entry.name}' holds {number}, which float32 rounds to {np.float32(number):.0f}. If "
            "smaller changes matter, take its usual value from it in the environment"
            f"{', or declare it as float64' if can_widen else ''}."
        )
