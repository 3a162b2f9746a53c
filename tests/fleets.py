"""A task with every kind of varying entry: pick a unit, a site that it may go to, and an amount."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

from ppo_lightning import ActorCritic, MessagePassing, Pick, SetAttention, Transform
from ppo_lightning.spaces.ragged import lengths

ORDER = ["unit", "target", "amount"]
OBSERVED = Dict(
    units=Sequence(Dict(place=Box(-9, 9, (2,)), kind=Discrete(3, start=1))),
    sites=Graph(Box(-9, 9, (2,)), Box(0, 1, (1,))),
    notes=Sequence(Box(-9, 9, ()), stack=True),
    clock=Box(0, 9, (1,)),
)
ACTED = Dict(unit=Pick("units"), target=Pick("sites"), amount=Discrete(2, start=5))


def small_agent(layers=1, **settings):
    encoders = {
        "units": SetAttention(4, layers, heads=2),
        "notes": SetAttention(4, layers=0),
        "sites": MessagePassing(4, layers),
    }
    defaults = {"hidden_sizes": [4], "action_order": ORDER, "encoders": encoders, "shared": True}
    return ActorCritic(**defaults | settings)


def draw(dice, units, sites, edges=3, notes=0):
    """An observation of these sizes, and its mask."""

    def numbers(*shape):
        return dice.random(shape).astype(np.float32)

    observation = {
        "units": tuple({"place": numbers(2), "kind": dice.integers(1, 4)} for _ in range(units)),
        "sites": GraphInstance(
            numbers(sites, 2), numbers(edges, 1), dice.integers(sites, size=(edges, 2))
        ),
        "notes": numbers(notes),
        "clock": numbers(1),
    }
    unit, target = dice.random(units) < 0.7, dice.random((units, sites)) < 0.6
    unit[dice.integers(units)] = target[range(units), dice.integers(sites, size=units)] = True
    return observation, {"unit": unit, "target": target}


class Fleet(gym.Env):
    """It pays the target's first number, and raises on a forbidden action. It ends in 3 steps."""

    observation_space, action_space = OBSERVED, ACTED

    def __init__(self, fewest=1, most=4):
        self.fewest, self.most = fewest, most

    def observe(self):
        sizes = self.np_random.integers(self.fewest, self.most + 1, 2)
        self.seen, self.mask = draw(self.np_random, *sizes, *self.np_random.integers(3, size=2))
        return self.seen, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe()

    def step(self, action):
        unit, target = action["unit"], action["target"]
        assert self.mask["unit"][unit] and self.mask["target"][unit, target]
        assert action["amount"] in (5, 6)
        self.count, reward = self.count + 1, float(self.seen["sites"].nodes[target, 0])
        observation, info = self.observe()
        return observation, reward, False, self.count == 3, info | {"cost": unit, "lane": target}


class Remembering(Transform):
    """Pays for the items of earlier rollouts, which it keeps in a plain list."""

    def __init__(self):
        super().__init__()
        self.kept = []

    def forward(self, batch, gamma):
        self.kept.append(batch.select("action_mask"))
        flags = lengths(torch.cat(self.kept)["action_mask"]).mean()
        return batch.set("reward", batch["reward"] * float(flags))


class FleetGame(ParallelEnv):
    metadata, render_mode, possible_agents = {}, None, ("first", "second")
    observation_space = dict.fromkeys(possible_agents, OBSERVED).get
    action_space = dict.fromkeys(possible_agents, ACTED).get

    def __init__(self):
        self.fleets = {agent: Fleet() for agent in self.possible_agents}

    def by_agent(self, results):
        return tuple({"first": a, "second": b} for a, b in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents, seeds = list(self.fleets), (seed, None if seed is None else seed + 99)
        fleets = zip(self.fleets.values(), seeds, strict=True)
        return self.by_agent(fleet.reset(seed=own) for fleet, own in fleets)

    def step(self, actions):
        result = self.by_agent(fleet.step(actions[agent]) for agent, fleet in self.fleets.items())
        self.agents = [] if result[3]["first"] else self.agents
        return result


def fleets_in_turns():
    return parallel_to_aec(FleetGame())
