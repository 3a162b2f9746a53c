"""Finding out whether snapshots are whole, which no look at an environment can tell."""

import hashlib
import pickle
from contextlib import suppress
from typing import Any

import numpy as np

from ppo_lightning.errors import SimulatorError
from ppo_lightning.rollouts.environments import CannotSnapshot, Ending, Environments
from ppo_lightning.spaces import Arrays

STEPS = 32


class Trial:
    """A snapshot from the run's first rollout, the actions that followed, and what they led to."""

    def __init__(self, envs: Environments, rollout_steps: int) -> None:
        self.envs = envs
        self.first_step = max(rollout_steps // 2, rollout_steps - STEPS)
        self.snapshot: Any = None
        self.actions: list[Arrays] = []
        self.outcome = hashlib.sha256()

    def step(self, actions: Arrays) -> list[Ending]:
        if not self.actions:
            with suppress(CannotSnapshot):  # the checkpoint's own attempt will say why
                self.snapshot = self.envs.snapshot()
        self.actions.append({name: values.copy() for name, values in actions.items()})
        return _step(self.envs, actions, self.outcome)

    def record(self) -> dict[str, Any] | None:
        if self.snapshot is None:
            return None
        actions = pickle.dumps(self.actions)
        return {"snapshot": self.snapshot, "actions": actions, "outcome": self.outcome.digest()}


def replay(envs: Environments, record: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    return record, passes(envs, record)


def passes(envs: Environments, record: dict[str, Any]) -> bool:
    """Whether these environments, once restored, step as the recorded ones did."""
    envs.restore(record["snapshot"])
    outcome = hashlib.sha256()
    for actions in pickle.loads(record["actions"]):
        try:
            _step(envs, actions, outcome)
        except SimulatorError:  # as when they have drifted to where the action is masked
            return False
    return bool(outcome.digest() == record["outcome"])


def _step(envs: Environments, actions: Arrays, outcome: Any) -> list[Ending]:
    endings = envs.step(actions)
    ended = np.array([ending.env for ending in endings], np.int64)
    for values in (*envs.observation.values(), envs.reward, ended):
        outcome.update(values.tobytes())
    return endings
