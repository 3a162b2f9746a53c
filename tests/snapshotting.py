"""A collector that is saved, and a new one that goes on from it."""

import io
import zlib
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from ppo_lightning import ActorCritic, GymRollouts


class Walker(gym.Env):
    """Subclasses say where the walker's place is kept."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start()
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def start(self):
        pass

    def move(self, action):
        return action + self.steps

    def step(self, action):
        self.steps += 1
        seen = float(self.move(int(action)))
        return np.float32([seen]), seen, self.steps == 7, False, {}


@contextmanager
def collecting(env, module=GymRollouts, **settings):
    torch.manual_seed(0)
    data = module(env, **{"num_envs": 2, "rollout_steps": 5} | settings)
    agent = ActorCritic(hidden_sizes=[4])
    agent.build(data.spaces, critic=True)
    try:
        data.start(agent.eval(), 0)
        yield data.collector
    finally:
        data.stop()


def following(collector):
    return next(iter(collector))["observation"]


def checkpointed(collector):
    file = io.BytesIO()
    torch.save(collector.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def saved(env, **settings):
    """The state after two rollouts, as a checkpoint gives it back; and the next observations."""
    with collecting(env, **settings) as collector:
        following(collector), following(collector)
        return checkpointed(collector), following(collector)


def continued(state, env, **settings):
    with collecting(env, **settings) as collector:
        collector.load_state_dict(state)
        return following(collector)


def readable(stored):
    """All the bytes and text in a checkpoint or a part of one, with what is compressed unpacked."""
    if isinstance(stored, dict | list | tuple):
        items = [*stored, *stored.values()] if isinstance(stored, dict) else stored
        return b" ".join(map(readable, items))
    if not torch.is_tensor(stored):
        return repr(stored).encode()
    try:
        return zlib.decompress(stored.numpy().tobytes())
    except zlib.error:
        return stored.numpy().tobytes()
