"""Reading an action mask's flags, in any form that an environment gives them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppo_lightning.errors import SettingError
from ppo_lightning.spaces.entry import Entry
from ppo_lightning.spaces.reading import as_array


def masks_by_name(mask: Any, layout: Any) -> dict[str, Any] | None:
    if isinstance(layout, str):
        return {layout: mask}
    if isinstance(layout, dict) and isinstance(mask, Mapping | None):
        given = {str(key): part for key, part in (mask or {}).items()}
        if given.keys() - set(map(str, layout)):
            return None
        pairs = [(given.get(str(key)), inner) for key, inner in layout.items()]
    elif isinstance(layout, tuple) and (mask is None or is_nested(mask, len(layout))):
        pairs = list(zip(mask or [None] * len(layout), layout, strict=True))
    else:
        return None
    found: dict[str, Any] = {}
    for pair in pairs:
        if (inner := masks_by_name(*pair)) is None:
            return None
        found |= inner
    return found


def shaped_flags(entry: Entry, mask: Any) -> np.ndarray:
    by_element = entry.size > 1 and (isinstance(mask, tuple) or _is_uneven(mask))
    flags = np.concatenate(list(flat_flags(mask if by_element else as_array(mask))))
    return flags if by_element else flags.reshape(as_array(mask).shape)


def _is_uneven(mask: Any) -> bool:
    return isinstance(mask, list) and len({as_array(part).size for part in mask}) > 1


def is_nested(mask: Any, length: int) -> bool:
    return (
        isinstance(mask, tuple | list) and len(mask) == length and not any(map(np.isscalar, mask))
    )


def flat_flags(mask: Any) -> Iterator[np.ndarray]:
    if isinstance(mask, tuple | list) and is_nested(mask, len(mask)):
        for part in mask:
            yield from flat_flags(part)
    else:
        flags = as_array(mask).ravel()
        if flags.dtype != bool and not (flags >= 0).all():  # logits such as -inf, or NaN
            raise SettingError(
                f"the action mask must hold 1 for allowed and 0 for forbidden, and is {flags[:8]}"
            )
        yield flags.astype(bool, copy=False)
