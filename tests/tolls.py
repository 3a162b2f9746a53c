"""One small task in the form that each data module takes.

The agent sees two random numbers, and is paid its action. Action 2 is barred while the first
number is below 0, each step costs the square of the action, and three steps make an episode.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import MaskedCategorical, ProbabilisticActor, ValueOperator

from ppo_lightning import TensorEnv

OBSERVED, LENGTH = Dict(observation=Box(-1, 1, (2,)), action_mask=MultiBinary(3)), 3


def seen_in(numbers):
    allowed = torch.arange(3, device=numbers.device) < 2 + (numbers[..., :1] >= 0)
    return {"observation": numbers, "action_mask": allowed}


def told(action):
    return {"cost": action**2, "lane": action + 1}


class Tolls(gym.Env):
    observation_space, action_space = OBSERVED, Discrete(3)

    def observe(self):
        numbers = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {"observation": numbers, "action_mask": np.int8([1, 1, numbers[0] >= 0])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), float(action), False, self.count == LENGTH, told(action)


gym.register("Tolls-v0", Tolls)


class TensorTolls(TensorEnv):
    observation_space, action_space, max_episode_steps = OBSERVED, Discrete(3), LENGTH

    def reset(self, num_envs):
        return {"numbers": 2 * torch.rand(num_envs, 2, device=self.device) - 1}

    def observe(self, state):
        return seen_in(state["numbers"])

    def step(self, state, action):
        return self.reset(len(action)), action, action < 0, told(action)


class TollGame(ParallelEnv):
    metadata, render_mode, possible_agents = {}, None, ("first", "second")
    observation_space = dict.fromkeys(possible_agents, OBSERVED).get
    action_space = dict.fromkeys(possible_agents, Discrete(3)).get

    def __init__(self):
        self.roads = {agent: Tolls() for agent in self.possible_agents}

    def by_agent(self, results):
        return tuple({"first": a, "second": b} for a, b in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents, seeds = list(self.roads), (seed, None if seed is None else seed + 99)
        roads = zip(self.roads.values(), seeds, strict=True)
        return self.by_agent(road.reset(seed=own) for road, own in roads)

    def step(self, actions):
        result = self.by_agent(road.step(actions[agent]) for agent, road in self.roads.items())
        self.agents = [] if result[3]["first"] else self.agents
        return result


def in_turns():
    return parallel_to_aec(TollGame())


class BatchedTollGame(EnvBase):
    group_map = {"drivers": ["first", "second"]}  # noqa: RUF012

    def __init__(self):
        super().__init__(batch_size=[2])
        own = {
            "observation": Unbounded((2, 2, 2)),
            "action_mask": Binary(3, (2, 2, 3), dtype=torch.bool),
            "info": Composite(cost=Unbounded((2, 2, 1)), lane=Unbounded((2, 2, 1)), shape=(2, 2)),
        }
        self.observation_spec = Composite(
            drivers=Composite(own, shape=(2, 2)), count=Unbounded((2, 1)), shape=(2,)
        )
        for spec, key, leaf in (
            ("action_spec", "action", Categorical(3, (2, 2))),
            ("reward_spec", "reward", Unbounded((2, 2, 1))),
        ):
            setattr(self, spec, Composite(drivers=Composite({key: leaf}, shape=(2, 2)), shape=(2,)))
        self.dice = torch.Generator()

    def _at(self, count, action):
        own = seen_in(2 * torch.rand(2, 2, 2, generator=self.dice) - 1) | {"info": told(action)}
        return TensorDict(drivers=TensorDict(own, [2, 2]), count=count, batch_size=[2])

    def _reset(self, tensordict):
        return self._at(torch.zeros(2, 1), torch.zeros(2, 2, 1))

    def _step(self, tensordict):
        count, paid = tensordict["count"] + 1, tensordict["drivers", "action"][..., None].float()
        ends = dict.fromkeys(("done", "terminated"), count == LENGTH)
        return self._at(count, paid).update(ends).set(("drivers", "reward"), paid)

    def _set_seed(self, seed):
        self.dice.manual_seed(seed)


class Actor(ProbabilisticActor):
    def __init__(self):
        logits = TensorDictModule(nn.Linear(2, 3), ["observation"], ["logits"])
        keys = {"logits": "logits", "mask": "action_mask"}
        super().__init__(logits, keys, distribution_class=MaskedCategorical)


class Critic(ValueOperator):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)))
