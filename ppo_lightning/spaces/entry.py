"""One array of an observation or an action."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import keys

#: 2 tells tables from pictures, and standardises numbers of any size. 1 is the first release's.
RULES = 2


@dataclass(frozen=True, eq=False)
class Entry:
    """One array of an observation or action."""

    name: str  #: the path joined by "/", or "observation" or "action" if the space does not nest
    path: tuple[Any, ...]
    categorical: bool  #: each element is one of the integers from ``low`` to ``high``
    low: np.ndarray
    high: np.ndarray
    rules: int = RULES  #: a saved policy keeps those that it was trained under
    #: Taken from each value before it becomes float32, which would round its changes away.
    origin: np.ndarray | None = None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.low.dtype

    @property
    def size(self) -> int:
        return self.low.size

    @cached_property
    def choices(self) -> list[int]:
        """How many values each element of a categorical entry can take."""
        return [
            int(high) - int(low) + 1
            for low, high in zip(self.low.flat, self.high.flat, strict=True)
        ]

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """Its dtype in the batch. Bytes stay bytes, so images take a quarter of the memory."""
        if self.categorical:
            return np.dtype(np.int64)
        return self.dtype if self.dtype == np.uint8 else np.dtype(np.float32)

    @cached_property
    def type(self) -> torch.dtype:
        """``dtype`` in torch. It is kept, since compiled code cannot look into NumPy's."""
        return getattr(torch, self.dtype.name, torch.float64)

    @cached_property
    def stored_type(self) -> torch.dtype:
        """``stored_dtype`` in torch."""
        return getattr(torch, self.stored_dtype.name, torch.float32)

    @cached_property
    def is_image(self) -> bool:
        """Whether it is a picture or grid, a large plane of bytes, or a stack of pictures."""
        if self.categorical or len(self.shape) not in (2, 3, 4):
            return False
        if len(self.shape) != 3 and self.dtype != np.uint8:
            return False
        if len(self.shape) == 2:
            return min(self.shape) >= 16
        first, middle, last = self.shape[-3:]
        side = sorted(self.shape[-3:])[1]
        if self.rules == 1 or (self.low.min() >= -255 and self.high.max() <= 255):
            return side >= 3
        # Without a picture's bounds, only its shape tells it from a table of unlike numbers.
        return side >= 36 or (side >= 16 and middle in (first, last))

    def pick(self, value: Any) -> Any:
        """This entry's part of a nested value."""
        for key in self.path:
            value = key.find_in(value) if type(key) is keys.NamedKey else value[key]
        return value

    def within(self, names: Iterable[str]) -> bool:
        """Whether one of ``names`` is this entry or a ``Dict`` or ``Tuple`` that holds it."""
        return any(is_within(self.name, name) for name in names)

    def __str__(self) -> str:
        if self.categorical:
            return f"{self.name}: choices {self.low.tolist()} to {self.high.tolist()}"
        return f"{self.name}: Box{list(self.shape)} {self.dtype}"

    def to_plain(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "path": [keys.to_plain(key) for key in self.path],
            "categorical": self.categorical,
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "low": plain_bound(self.low),
            "high": plain_bound(self.high),
            "rules": self.rules,
            "origin": None if self.origin is None else self.origin.tolist(),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Entry":
        low, high = (np.full(plain["shape"], plain[key], plain["dtype"]) for key in ("low", "high"))
        path = tuple(keys.from_plain(key) for key in plain["path"])
        origin = None if plain.get("origin") is None else np.array(plain["origin"], np.float64)
        return cls(
            plain["name"], path, plain["categorical"], low, high, plain.get("rules", 1), origin
        )


def require_entries(setting: str, wanted: Iterable[str], names: Sequence[str]) -> None:
    for name in wanted:
        if not any(is_within(entry, name) for entry in names):
            raise SettingError(
                f"{setting} names '{name}', but the observation's entries are {names}; use one "
                "of those"
            )


def is_within(entry: str, name: str) -> bool:
    return entry == name or entry.startswith(f"{name}/")


def plain_bound(bound: np.ndarray) -> Any:
    uniform = bound.size and (bound == bound.flat[0]).all()
    return bound.flat[0].item() if uniform else bound.tolist()
