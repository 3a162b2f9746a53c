"""Small environments whose right answers are known."""

import enum
import os
import random
import threading
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, flatten


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


class Counter(gym.Env):
    """Observes its step count, in one array that it changes in place. Rewards 1."""

    observation_space = Box(0, 1000, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, lengths=(2, 3), truncate=False, fault=None, offset=0, blind=False):
        self.lengths, self.truncate, self.fault, self.offset, self.blind = (
            lengths,
            truncate,
            fault,
            offset,
            blind,
        )
        self.array, self.episode, self.steps = np.zeros(1, np.float32), -1, 0
        self.lock = threading.Lock() if fault == "unpicklable" else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.count, self.array[0] = self.episode + 1, 0, self.offset
        return self.array, {}

    def step(self, action):
        self.count, self.steps = self.count + 1, self.steps + 1
        self.array[0] += not self.blind
        reward, ended = 1.0, self.count == self.lengths[self.episode % len(self.lengths)]
        if self.steps == 4 and self.fault in ("raise", "exit", "hang"):
            {"raise": lambda: 1 / 0, "exit": lambda: os._exit(7), "hang": lambda: time.sleep(600)}[
                self.fault
            ]()
        if self.steps == 41 and self.fault == "reward":
            reward = np.inf
        if self.steps == 41 and self.fault == "observation":
            self.array[0] = np.nan
        info = {"received": action[0], "pair": [1, 2]} | (
            {"success": self.count == 2} if ended else {}
        )
        return self.array, reward, ended and not self.truncate, ended and self.truncate, info


class GlobalDice(gym.Env):
    """Draws from the global generators, as many hand-written environments do."""

    observation_space = Box(0, 1, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        observation = np.float32([random.random(), np.random.rand() * torch.rand(()).item()])
        return observation, float(action), random.random() < 0.1, False, {}


class Reconnects(Counter):
    """Holds something that cannot be pickled, and says how to do without it."""

    def __init__(self):
        super().__init__(lengths=(5, 7), fault="unpicklable")

    def __getstate__(self):
        return vars(self) | {"lock": None}


class ByRank(Counter):
    """Process 0 sees only 0, and finishes no episode; process 1 sees only 2."""

    def __init__(self):
        rank = int(os.environ.get("LOCAL_RANK", 0))
        super().__init__(lengths=(3 if rank else 10**6,), offset=2 * rank, blind=True)


class Keeps(Counter):
    """Takes any arguments, and shows the test what they were."""

    latest = None

    def __init__(self, **arguments):
        super().__init__()
        Keeps.latest = arguments


class AnySpaces(gym.Env):
    """Random observations; fails on an action that is outside its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return (
            self.observation_space.sample(),
            self.np_random.random(),
            self.np_random.random() < 0.3,
            False,
            {},
        )


class Match(gym.Env):
    """Shows one of two observations, and pays for closeness to the action that goes with it."""

    def __init__(self, observation_space, observations, action_space, actions):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations, self.targets = observations, [flatten(action_space, a) for a in actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.which = self.np_random.integers(2)
        return self.observations[self.which], {}

    def step(self, action):
        flat = flatten(self.action_space, action).astype(float)
        near, far = (np.abs(flat - self.targets[i]).sum() for i in (self.which, 1 - self.which))
        gap = np.abs(self.targets[0].astype(float) - self.targets[1]).sum()
        return self.observations[self.which], (far - near) / gap, True, False, {}


class Masked(gym.Env):
    """Two of four actions are allowed, at random; fails on any other."""

    action_space = Discrete(4)

    def __init__(self, source="info", dead_end=None):
        self.source, self.dead_end = source, dead_end
        inner = Box(0, 1, (1,))
        self.observation_space = (
            Dict(x=inner, action_mask=Box(0, 1, (4,), np.int8))
            if source == "observation"
            else inner
        )
        if source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe()

    def observe(self):
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0])) * (
            self.count != self.dead_end
        )
        x = np.float32([self.count / 3])
        if self.source == "observation":
            return {"x": x, "action_mask": self.mask}, {}
        return x, {"action_mask": self.mask} if self.source == "info" else {}

    def step(self, action):
        assert self.mask[action], "a masked action was taken"
        self.count += 1
        observation, info = self.observe()
        return observation, float(action), self.count == 3, False, info


class Recall(gym.Env):
    """Needs memory, masks and mixed actions: repeat a cue from 2 or 3 steps ago, by door and dial.

    The cue's door is one of two, of which the mask allows one. A perfect episode scores 2.
    """

    observation_space = Dict(cue=Discrete(3), secret=Box(-1, 1, (1,)))
    action_space = Dict(door=Discrete(4), dial=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.np_random.integers(2, 4)
        return self.observe(self.cue)

    def observe(self, shown):
        self.mask = np.tile(self.np_random.permutation([True, False]), 2)
        return {"cue": shown, "secret": np.float32([self.cue])}, {
            "action_mask": {"door": self.mask}
        }

    def step(self, action):
        assert self.mask[action["door"]], "a masked action was taken"
        self.left -= 1
        reward = (action["door"] // 2 == self.cue) + action["dial"][0] * (2 * self.cue - 1)
        observation, info = self.observe(2)
        return observation, reward * (self.left == 0), self.left == 0, False, info


def write_recall_episodes(path, seed=0):
    """Perfect play, in which each step's action names the cue."""
    env, steps = Recall(), []
    for episode in range(30):
        (seen, _), done = env.reset(seed=100 * seed + episode), False
        while not done:
            action = {"door": 2 * env.cue + env.mask[1], "dial": np.float32([2 * env.cue - 1])}
            step = {f"observations/{key}": value for key, value in seen.items()}
            step |= {f"actions/{key}": value for key, value in action.items()}
            step["action_masks"] = env.mask
            seen, _, done, _, _ = env.step(action)
            steps.append(step | {"terminations": done})
    np.savez(path, **{key: [step[key] for step in steps] for key in steps[0]})


class Toll(Counter):
    """Reports a cost on each episode's third step, and on no other."""

    def __init__(self, lengths=(6,), cost=1.0, **settings):
        super().__init__(lengths, **settings)
        self.cost = cost

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": self.cost} if self.count == 3 else {}


class Risky(gym.Env):
    """One step. Action 1 pays ``pay`` and costs 1; action 0 does neither."""

    observation_space, action_space = Discrete(2), Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay * action, True, False, {"cost": action}


class CostlyRecall(Recall):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"cost": abs(action["dial"][0])}


for env in (Counter, GlobalDice, Reconnects, ByRank, Keeps, Masked, Recall, Toll, CostlyRecall):
    gym.register(f"{env.__name__}-v0", entry_point=env)


class TinyRewards(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * 2**-20, *rest
