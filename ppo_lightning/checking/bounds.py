"""Observations that lie outside their space."""

import re
from collections.abc import Sequence

import numpy as np
from tensordict import TensorDict

from ppo_lightning.batch import unpack
from ppo_lightning.checking.diagnosis import Finding
from ppo_lightning.checking.transitions import counted
from ppo_lightning.errors import SimulatorError
from ppo_lightning.spaces import Entry

#: How collectors word their refusals of a value: a wrong choice, shape or type, or NaN.
REFUSED_VALUE = re.compile(r"outside its space|does not fit|in '(next_)?observation")


def outside_box(entries: Sequence[Entry], batch: TensorDict) -> Finding | None:
    """Collectors let a ``Box``'s bounds be passed, since training can go on."""
    seen, valid = unpack(batch["observation"], "observation"), counted(batch).numpy()
    for entry in (entry for entry in entries if not entry.categorical):
        origin = np.zeros(entry.shape) if entry.origin is None else entry.origin
        with np.errstate(over="ignore"):  # rounded as the values were
            low, high = ((b - origin).astype(entry.stored_dtype) for b in (entry.low, entry.high))
        values = seen[entry.name].numpy()[valid]
        outside = (values < low) | (values > high)
        if outside.any():
            step, *rest = np.argwhere(outside)[0].tolist()
            at = tuple(rest)
            count = outside.reshape(len(values), -1).any(1).sum()
            return Finding(
                "outside_space",
                f"'{entry.name}'{rest or ''} was {values[step][at] + origin[at]:.7g}, and its "
                f"space allows {entry.low[at]:.7g} to {entry.high[at]:.7g}. In that rollout, "
                f"{count:,} of {len(values):,} steps were outside. If the value is right, widen "
                "the bounds. If not, look for a wrong unit or order, or a state that should be "
                "clipped or end the episode.",
            )
    return None


def refusal(error: SimulatorError) -> Finding:
    """What would have stopped a run."""
    code = "outside_space" if REFUSED_VALUE.search(str(error)) else "failed"
    return Finding(code, f"A run would stop, as this check did: {error}")
