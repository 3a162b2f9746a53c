"""A user's own code, as written against the first release. The stored runs name it: do not edit."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import nn

from ppo_lightning import PPO, Agent, Objective
from ppo_lightning.acting import Decision


class Rooms(gym.Env):
    """Nested observations and actions."""

    observation_space = Dict(room=Discrete(3), arm=Tuple([Box(-1, 1, (2,)), Discrete(2)]))
    action_space = Dict(door=Discrete(3), push=Box(-2, 2, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(0), {}

    def observe(self, room):
        return {"room": room, "arm": (self.np_random.uniform(-1, 1, 2).astype("f"), room % 2)}

    def step(self, action):
        reward = float(action["push"][0] * (action["door"] - 1))
        return self.observe(action["door"]), reward, self.np_random.random() < 0.1, False, {}


class Doors(gym.Env):
    """Two of four doors are open, at random."""

    observation_space = Box(0, 1, (4,))
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def observe(self):
        mask = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        return mask.astype("f"), {"action_mask": mask}

    def step(self, action):
        observation, info = self.observe()
        return observation, float(action), self.np_random.random() < 0.1, False, info


gym.register("StoredRooms-v0", entry_point=Rooms)
gym.register("StoredDoors-v0", entry_point=Doors)


class TwoLayers(Agent):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.scale = scale

    def build(self, spaces, *, critic):
        size = spaces.observation[0].size
        self.policy, self.critic = nn.Linear(size, spaces.action[0].choices[0]), nn.Linear(size, 1)

    def logits(self, observation):
        return (self.scale * self.policy(observation)).log_softmax(-1)

    def act(self, observation, mask, state, generator):
        logits = self.logits(observation["observation"])
        action = logits.argmax(-1)
        if generator is not None:
            action = logits.exp().multinomial(1, generator=generator)[:, 0]
        return Decision({"action": action}, {"action": action, "old_logits": logits}, state)

    def annotate(self, batch):
        batch["old_log_prob"] = batch["old_logits"].gather(-1, batch["action"][..., None])[..., 0]
        batch["old_value"], batch["next_value"] = self.values(batch)
        return batch

    def values(self, batch):
        return tuple(self.critic(batch[key])[..., 0] for key in ("observation", "next_observation"))

    def score(self, batch):
        old, new = batch["old_logits"], self.logits(batch["observation"])
        batch["log_prob"] = new.gather(-1, batch["action"][..., None])[..., 0]
        batch["entropy"] = -(new.exp() * new).sum(-1)
        batch["kl"] = (old.exp() * (old - new)).sum(-1)
        batch["value"] = self.critic(batch["observation"])[..., 0]
        return batch

    def critic_parameters(self):
        return self.critic.parameters()


class Drift(Objective):
    """Has a parameter, so its place in the optimiser matters."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Linear(1, 1)

    def forward(self, batch):
        return {"loss": (self.offset(batch["log_ratio"][..., None])[..., 0] - 1).square()}


class Doubled(PPO):
    """Overrides the steps around the update."""

    def prepare(self, rollout):
        rollout["reward"] = 2 * rollout["reward"]
        return super().prepare(rollout)

    def conclude(self, batch, update_metrics, adapt):
        super().conclude(batch, update_metrics | {"doubled": float(batch["reward"].mean())}, adapt)


def goodness(prompt, response):
    return response.split().count("good") / 4
