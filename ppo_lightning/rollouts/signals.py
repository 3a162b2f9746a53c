"""Signals: numbers in ``info`` that count at each step, as a reward does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ppo_lightning.advantages.sums import sum_so_far
from ppo_lightning.errors import SettingError, SimulatorError


class Signals:
    """Adds up each signal over each episode, across rollouts."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = list(names)
        #: Those that no step's ``info`` has had so far.
        self.unreported = set(names)
        self.totals: torch.Tensor | None = None

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def read(self, name: str, value: Any) -> Any:
        """One environment's report, which may be an array of one number."""
        self.unreported.discard(name)
        if np.size(value) != 1:
            raise _not_a_number(name, np.shape(value))
        return np.reshape(value, ())

    def read_rows(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """As ``read``, for all environments at once."""
        self.unreported.discard(name)
        if values.shape[1:].numel() != 1:
            raise _not_a_number(name, values.shape[1:])
        return values.reshape(len(values)).float()

    def add_totals(self, batch: TensorDict) -> None:
        """``episode_signals`` has each sum where ``episode_return`` has the return."""
        terms = torch.stack([batch["info", name] for name in self.names])
        if self.totals is not None:
            terms[..., 0] += self.totals.to(terms.device)
        ended = batch["episode_length"] > 0
        so_far = sum_so_far(terms, 1, ended)
        self.totals = torch.where(ended[:, -1], 0, so_far[..., -1])
        sums = dict(zip(self.names, torch.where(ended, so_far, 0), strict=True))
        batch["episode_signals"] = TensorDict(sums, batch.batch_size)

    def state_dict(self) -> dict[str, Any]:
        totals = None if self.totals is None else self.totals.cpu()
        return {"names": self.names, "totals": totals, "unreported": sorted(self.unreported)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is not None and state["names"] == self.names:
            self.totals, self.unreported = state["totals"], set(state["unreported"])


def _not_a_number(name: str, shape: Sequence[int]) -> SimulatorError:
    return SimulatorError(
        f"the signal info['{name}'] must be one number, not shape {list(shape)}; sum it, or report "
        "each part under a name of its own"
    )


def signal_names(signals: Sequence[str], info_keys: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys([signals] if isinstance(signals, str) else signals))
    for name in names:
        if name in ("return", "length"):
            raise SettingError(f"a signal named '{name}' would replace episode/{name}; rename it")
        if name in info_keys:
            raise SettingError(
                f"'{name}' is in both signals, which are summed, and info_keys, which keep their "
                "latest value; leave it out of one"
            )
    return names
