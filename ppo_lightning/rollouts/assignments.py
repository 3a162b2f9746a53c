"""What ``set_attr`` has been given, so that a resume can tell a repeat from a change."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ppo_lightning.storage import digests

#: For each attribute, digests of the ``first`` value, from before the run, and of its ``latest``.
Record = dict[str, dict[str, str]]


class Assignments:
    def __init__(self) -> None:
        #: Given before the environments ran, and held until the first rollout.
        self.waiting: dict[str, Any] = {}
        self.latest: dict[str, Any] = {}
        self.record: Record = {}

    def begin(self) -> None:
        self.latest = {}
        self.record = {name: {"first": _digest(value)} for name, value in self.waiting.items()}

    def state_dict(self) -> Record:
        state = dict(self.record)
        for name, value in self.latest.items():
            state[name] = state.get(name, {}) | {"latest": _digest(value)}
        return state

    def resume(self, saved: Record) -> list[str]:
        """The simulators are as saved. Returns the attributes that now get a new value."""
        self.record, changed = saved, []
        for name, value in list(self.waiting.items()):
            known = saved.get(name, {})
            if _digest(value) not in known.values():
                changed.append(name)
                self.record = self.record | {name: {"first": _digest(value)}}
            elif _digest(value) != known.get("latest", known.get("first")):
                del self.waiting[name]  # a script's opening line, which the run has since overruled
        return changed


def _digest(value: Any) -> str:
    return digests.of_records([_plain(value)])


def _plain(value: Any) -> Any:
    """An object of another kind is known only by its class."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, int | float | str | None) else type(value).__qualname__
