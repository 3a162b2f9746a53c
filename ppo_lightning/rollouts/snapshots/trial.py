"""Finding out whether snapshots are whole, which no look at an environment can tell."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ppo_lightning.rollouts.environments import Backend, BatchedEnvironments, CannotSnapshot
from ppo_lightning.rollouts.snapshots.contents import TENSOR
from ppo_lightning.rollouts.snapshots.restricted.unpickler import load_values
from ppo_lightning.spaces import Arrays
from ppo_lightning.spaces.ragged import to_bytes

STEPS = 32


class Trial:
    """A snapshot from the run's first rollout, the actions that followed, and what they led to."""

    def __init__(self, envs: Backend, rollout_steps: int) -> None:
        self.envs = envs
        self.recorded = range(max(rollout_steps // 2, rollout_steps - STEPS), rollout_steps)
        self.count = 0
        self.snapshot: Any = None
        self.actions: list[Arrays] = []
        self.outcome = hashlib.sha256()

    def step(self, actions: Any) -> Any:
        number, self.count = self.count, self.count + 1
        if number == self.recorded.start:
            with suppress(CannotSnapshot):  # the checkpoint's own attempt will say why
                self.snapshot = _snapshot(self.envs)
        if self.snapshot is None or number not in self.recorded:
            return self.envs.step(actions)
        self.actions.append({name: _copied(values) for name, values in actions.items()})
        return _step(self.envs, actions, self.outcome)

    def record(self) -> dict[str, Any] | None:
        if self.snapshot is None:
            return None
        actions = pickle.dumps(self.actions, 4)
        return {"snapshot": self.snapshot, "actions": actions, "outcome": self.outcome.digest()}


def replay(envs: Backend, record: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The record for later checkpoints, and whether restored environments step as it says."""
    steps, outcome = load_values(record["actions"]), hashlib.sha256()
    envs.restore(record["snapshot"])
    # Taken anew, so that no checkpoint passes on the secrets of an older one.
    record = record | {"snapshot": _snapshot(envs)}
    for actions in steps:
        try:
            _step(envs, _as_given(envs, actions), outcome)
        except Exception:  # as when they have drifted to where the action is masked
            return record, False
    return record, outcome.digest() == record["outcome"]


def shares(snapshot: Any) -> Iterator[dict[str, Any]]:
    """Workers give a snapshot each, and a user's back end may give any bytes."""
    if isinstance(snapshot, list):
        for part in snapshot:
            yield from shares(part)
    elif isinstance(snapshot, dict) and snapshot.keys() >= {"stream", "large", "notes"}:
        yield snapshot


def _snapshot(envs: Backend) -> Any:
    snapshot = envs.snapshot()
    for share in shares(snapshot):
        del share["arguments"]  # one that has not changed this early may yet prove to be state
    return snapshot


def _copied(values: Any) -> np.ndarray:
    return np.array(values.cpu().numpy() if torch.is_tensor(values) else values)


def _as_given(envs: Backend, actions: Arrays) -> Any:
    if not isinstance(envs, BatchedEnvironments):
        return actions
    device = next(iter(envs.observation.values())).device
    return {name: torch.from_numpy(values).to(device) for name, values in actions.items()}


def _step(envs: Any, actions: Any, outcome: Any) -> Any:
    if isinstance(envs, BatchedEnvironments):
        step = envs.step(actions)
        for tensor in (*envs.observation.values(), step["reward"], step["done"]):
            outcome.update(TENSOR.read(tensor))
        return step
    endings = envs.step(actions)
    ended = np.array([ending.env for ending in endings], np.int64)
    for values in (*envs.observation.values(), envs.reward, ended):
        outcome.update(to_bytes(values))
    return endings
