"""The action that points at one of a varying number of things."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from ppo_lightning.spaces.entry import Entry


class Pick(gym.Space[np.int64]):
    """An action: the index of one item of a ``Sequence``, or of one node of a ``Graph``.

    Args:
        of: The entry of a ``Dict`` observation, with "/" between nested keys. It may be left out
            where the observation has only one ``Sequence`` or ``Graph``.
    """

    def __init__(self, of: str | None = None, seed: int | None = None) -> None:
        super().__init__((), np.int64, seed)
        self.of = of

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> np.int64:
        """One that the mask allows. With no mask it is 0, since a space cannot see the items."""
        if probability is not None:
            return np.int64(self.np_random.choice(len(probability), p=probability))
        return np.int64(0 if mask is None else self.np_random.choice(np.flatnonzero(mask)))

    def contains(self, x: Any) -> bool:
        return np.ndim(x) == 0 and np.asarray(x).dtype.kind in "iu" and bool(x >= 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pick) and other.of == self.of

    def __repr__(self) -> str:
        return "Pick()" if self.of is None else f"Pick(of={self.of!r})"


@dataclass(frozen=True, eq=False)
class PickEntry(Entry):
    """A ``Pick``. Its bounds mean nothing: it has as many choices as there are items."""

    of: str = ""  #: the name of the observation's entry

    def __str__(self) -> str:
        return f"{self.name}: one of {self.of}"

    def to_plain(self) -> dict[str, Any]:
        return super().to_plain() | {"of": self.of}
