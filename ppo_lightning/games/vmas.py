"""Making VMAS's games, and keeping their random states apart."""

import importlib.util
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, StepCounter, TransformedEnv

from ppo_lightning.errors import missing_extra
from ppo_lightning.rollouts.making import EnvMaker, naming_failures

VMAS = "vmas:"


class OwnRandomness:
    """All VMAS environments of a process share one random state. Each game needs its own."""

    def __init__(self, state: list[Any] | None = None) -> None:
        self.state = state

    @contextmanager
    def in_place(self) -> Iterator[None]:
        module = sys.modules.get("vmas.simulator.environment.environment")
        shared = getattr(module and module.Environment, "vmas_random_state", [])
        before = shared[:]
        shared[:] = self.state or before
        try:
            yield
        finally:
            self.state, shared[:] = shared[:], before


def make_vmas(make: EnvMaker, games: int, device: Any) -> EnvBase:
    if importlib.util.find_spec("vmas") is None:
        raise missing_extra("vmas", make.name)
    from torchrl.envs import VmasEnv

    arguments = {"device": device, **make.env_kwargs}
    limit = arguments.pop("max_steps", None)  # VMAS would report its own as a termination
    with naming_failures(make):
        importlib.import_module("vmas")
        # A scenario may draw as it builds its world. The run seeds and saves these, and not VMAS's.
        generators = [torch.get_rng_state(), np.random.get_state(), random.getstate()]
        with OwnRandomness(generators).in_place():
            env = VmasEnv(make.env_id.removeprefix(VMAS), num_envs=games, **arguments)
    return env if limit is None else TransformedEnv(env, StepCounter(limit))
