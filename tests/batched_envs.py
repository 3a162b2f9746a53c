"""Batched simulators whose right answers are known, three of them with real ones' conventions."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_lightning import TensorEnv


class Counting:
    """Row i counts its steps and ends after i + 2: even rows terminate, and odd ones time out."""

    single_action_space = Box(-1, 1, (1,))

    def __init__(self, num_envs=2, device="cpu"):
        self.num_envs, self.device, self.closed = num_envs, device, False
        self.rows = torch.arange(num_envs, device=device)
        self.count = torch.zeros(num_envs, 1, device=device)  # the same memory at every step
        self.pay = torch.ones(num_envs, device=device)

    def advance(self, action):
        assert action.device == self.count.device and action.shape == (self.num_envs, 1)
        action *= 100
        self.count += 1
        done = self.count[:, 0] == self.rows + 2
        final = self.count.clone()
        self.count *= ~done[:, None]
        return final, done & (self.rows % 2 == 0), done & (self.rows % 2 == 1)


class LikeIsaacLab(Counting, gym.Env):
    """A ``gym.Env`` with groups of observations, and final ones only if they are asked for."""

    is_vector_env = True
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = Dict(policy=Box(-np.inf, np.inf, (1,)))

    def __init__(self, num_envs=2, device="cpu", **settings):
        super().__init__(num_envs, device)
        self.cfg = SimpleNamespace(**{"compute_final_obs": False} | settings)
        self.extras = {}

    def reset(self, *, seed=None, options=None):
        return {"policy": self.count.zero_()}, self.extras

    def step(self, action):
        final, terminated, truncated = self.advance(action)
        if getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = {"policy": final}
        return {"policy": self.count}, self.pay, terminated, truncated, self.extras


class LikeMjlab(Counting):
    """No ``gym.Env``, with spaces of its own. It gives final observations only if it is reset."""

    is_vector_env, metadata = True, {}
    single_action_space = SimpleNamespace(shape=(1,), dtype="float32", low=-1, high=1)
    single_observation_space = SimpleNamespace(
        spaces={"policy": SimpleNamespace(shape=(1,), dtype="float32", low=-np.inf, high=np.inf)}
    )

    def __init__(self, num_envs=2, **settings):
        super().__init__(num_envs)
        self.cfg, self.unwrapped = SimpleNamespace(auto_reset=True, **settings), self

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.count[slice(None) if env_ids is None else env_ids] = 0
        return {"policy": self.count}, {}

    def step(self, action):
        final, terminated, truncated = self.advance(action)
        if not self.cfg.auto_reset:
            self.count.copy_(final)
        return {"policy": self.count}, self.pay, terminated, truncated, {}

    def close(self):
        pass


class InTensors(gym.vector.VectorWrapper):
    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": options["reset_mask"].numpy()}
        return torch.tensor(self.env.reset(seed=seed, options=options)[0]), {}

    def step(self, actions):
        *arrays, info = self.env.step(actions.numpy())
        return *map(torch.tensor, arrays), info


class LikeManiSkill(Counting, VectorEnv):
    """It declares no autoreset mode, and gives final observations and infos with a mask."""

    single_observation_space = Box(-np.inf, np.inf, (1,))
    auto_reset = True

    def reset(self, *, seed=None, options=None):
        return self.count.zero_(), {}

    def step(self, action):
        final, terminated, truncated = self.advance(action)
        done = terminated | truncated
        info = {"success": torch.zeros_like(done), "final_info": {"success": terminated}}
        info |= {"final_observation": final, "_final_observation": done, "_final_info": done}
        return self.count, self.pay, terminated, truncated, info


class Clock(TensorEnv):
    """Counts its steps. Row i terminates after i + 2, unless the time limit comes first."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2, start=5)
    max_episode_steps = 3

    def __init__(self, pay=1.0):
        super().__init__()
        self.pay = pay
        self.register_buffer("bonus", torch.tensor(0.0))

    def reset(self, num_envs):
        rows = torch.arange(num_envs, device=self.device)
        return {"count": 0 * rows, "end": rows + 2}

    def observe(self, state):
        return state["count"]

    def step(self, state, action):
        count = state["count"] + 1
        reward = (self.pay + self.bonus) * (action >= 5)
        return state | {"count": count}, reward, count == state["end"]


class Doors(TensorEnv):
    """Nested spaces, noise and a mask. It pays for the door that it shows; a shut one costs 100."""

    observation_space = Dict(
        hint=Tuple([Discrete(3), Box(-9, 9, (2,))]), action_mask=Dict(door=MultiDiscrete([2] * 3))
    )
    action_space = Dict(door=Discrete(3), push=Box(-1, 1, (2,)))
    max_episode_steps = 5

    def reset(self, num_envs):
        return {"door": torch.randint(3, (num_envs,), device=self.device)}

    def observe(self, state):
        door = state["door"]
        shut = (door[:, None] + 1) % 3 == torch.arange(3, device=self.device)
        noise = torch.randn(len(door), 2, device=self.device)
        return {"hint": (door, noise), "action_mask": {"door": ~shut}}

    def step(self, state, action):
        door, chosen = state["door"], action["door"]
        reward = (
            1.0 * (chosen == door) - 100.0 * (chosen == (door + 1) % 3) + action["push"][:, 0] / 100
        )
        return self.reset(len(door)), reward, torch.rand(len(door), device=self.device) < 0.1
