"""Small environments, each sound unless it is given a bug by name."""

import signal
import time
from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Walk(gym.Env):
    """Each step costs the distance from 0."""

    observation_space, action_space = Box(-5, 5, (1,)), Discrete(3)

    def __init__(self, bugs=(), length=20, api_key=None):
        self.bugs, self.length, self.closed = bugs, length, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if "unseeded" in self.bugs else seed)
        self.place, self.steps, self.owed = self.np_random.uniform(-3, 3), 0, deque()
        return self.observe(), {}

    def observe(self):
        if "noise" in self.bugs:
            return np.float32([self.np_random.uniform(-5, 5)])
        if self.steps == 10 and {"far", "nan"} & set(self.bugs):
            return np.float32([7 if "far" in self.bugs else np.nan])
        return np.float32([self.place])

    def step(self, action):
        if "hangs" in self.bugs:
            if signal.getitimer(signal.ITIMER_REAL)[0]:  # so that no test waits for its alarm
                signal.setitimer(signal.ITIMER_REAL, 0.02)
            time.sleep(60)
        if "crashes" in self.bugs and self.steps == 10:
            raise OSError("no licence")
        push = 0 if "deaf" in self.bugs else action - 1
        self.place = min(5, max(-5, self.place + push + self.np_random.normal(0, 0.3)))
        self.steps += 1
        self.owed.append(0.0 if "unpaid" in self.bugs else -abs(self.place))
        delay = 3 if "late" in self.bugs else self.length if "at the end" in self.bugs else 0
        reward = self.owed.popleft() if len(self.owed) > delay else 0.0
        over = self.steps == self.length
        return self.observe(), reward + over * sum(self.owed), False, over, {}

    def close(self):
        self.closed = True


class Cue(gym.Env):
    """Name the card of ``delay`` steps ago, or the "first" or the "next". All are independent."""

    observation_space = action_space = Discrete(4)

    def __init__(self, delay=0, length=30, seeded=True):
        self.delay, self.length, self.seeded = delay, length, seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.cards = [int(self.np_random.integers(4))]
        return self.cards[-1], {}

    def step(self, action):
        delay = {"first": len(self.cards) - 1, "next": -1}.get(self.delay, self.delay)
        self.cards.append(int(self.np_random.integers(4)))
        right = len(self.cards) > delay + 1 and action == self.cards[-2 - delay]
        return self.cards[-1], float(right), len(self.cards) > self.length, False, {}


class Walkers(ParallelEnv):
    """Two agents with a ``Walk`` each. The second has the bugs."""

    possible_agents = ("sound_0", "other_0")

    def __init__(self, bugs=()):
        self.walks = dict(zip(self.possible_agents, [Walk(), Walk(bugs)], strict=True))

    def observation_space(self, agent):
        return Walk.observation_space

    def action_space(self, agent):
        return Walk.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        seen = [walk.reset(seed=s)[0] for walk, s in zip(self.walks.values(), seeds, strict=True)]
        return dict(zip(self.agents, seen, strict=True)), {agent: {} for agent in self.agents}

    def step(self, actions):
        steps = {agent: self.walks[agent].step(actions[agent]) for agent in self.agents}
        self.agents = [agent for agent, step in steps.items() if not step[3]]
        return tuple({agent: step[part] for agent, step in steps.items()} for part in range(5))
