"""Whether ``check`` finds planted bugs, and leaves standard environments alone.

python benchmarks/check.py [--seed 0] [WORD ...]

Words choose the cases whose names hold one. The exit status is 1 if a case goes wrong.
"""

import argparse
import sys
import time
from collections import deque
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

from ppo_lightning import check, envs

ATARI = {
    "env_kwargs": {"frameskip": 1, "obs_type": "grayscale"},
    "wrappers": [
        "AtariPreprocessing",
        "ppo_lightning.rollouts.atari.EpisodicLife",
        "ppo_lightning.rollouts.atari.FireOnReset",
        {"class_path": "FrameStackObservation", "init_args": {"stack_size": 4}},
    ],
}
STANDARD = [
    ("CartPole-v1", {}),
    ("Acrobot-v1", {}),
    ("Pendulum-v1", {}),
    ("MountainCar-v0", {}),
    ("MountainCarContinuous-v0", {}),
    ("LunarLander-v3", {}),
    ("FrozenLake-v1", {}),
    ("Taxi-v4", {}),
    ("CliffWalking-v1", {}),
    ("Blackjack-v1", {}),
    ("HalfCheetah-v5", {}),
    ("Hopper-v5", {}),
    ("Reacher-v5", {}),
    ("Humanoid-v5", {}),
    ("ALE/Breakout-v5", ATARI),
    ("popgym:popgym-RepeatPreviousEasy-v0", {}),
    ("popgym:popgym-PositionOnlyPendulumEasy-v0", {}),
    ("popgym:popgym-HigherLowerEasy-v0", {}),
    ("popgym:popgym-RepeatFirstEasy-v0", {}),
    ("popgym:popgym-CountRecallEasy-v0", {}),
    ("classic/tictactoe-v3", {}),
    ("classic/rps-v2", {}),
    ("mpe2.simple_spread_v4", {}),
    ("mpe2.simple_tag_v4", {"teams": {"hunters": "adversary_*", "prey": "agent_*"}}),
    ("ppo_lightning.envs.CartPole", {}),
    ("ppo_lightning.envs.Pendulum", {}),
    ("CartPole-v1", {"backend": "vector"}),
    ("Pendulum-v1", {"backend": "envpool"}),
]
#: Findings that are true of a standard environment.
TRUE = {"MountainCar-v0": {"no_signal"}}
DELAY = 5


class RandomObservation(gym.ObservationWrapper):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return super().reset(seed=seed, options=options)

    def observation(self, observation):
        return self.observation_space.sample()


class ConstantReward(gym.RewardWrapper):
    def __init__(self, env, constant=0.0):
        super().__init__(env)
        self.constant = constant

    def reward(self, reward):
        return self.constant


class IgnoredAction(gym.ActionWrapper):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.action_space.seed(seed)
        return super().reset(seed=seed, options=options)

    def action(self, action):
        return self.action_space.sample()


class LateReward(gym.Wrapper):
    """What is still owed when the episode ends is paid then."""

    def __init__(self, env, delay=DELAY):
        super().__init__(env)
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        self.owed = deque()
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.owed.append(reward)
        reward = self.owed.popleft() if len(self.owed) > self.delay else 0.0
        if terminated or truncated:
            reward += sum(self.owed)
        return observation, reward, terminated, truncated, info


class Unseeded(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(options=options)


class OutOfSpace(gym.ObservationWrapper):
    """One observation in a thousand is just beyond the upper bound."""

    def observation(self, observation):
        space = self.observation_space
        if self.np_random.random() > 1e-3:
            return observation
        return space.n if isinstance(space, gym.spaces.Discrete) else space.high + 1


class NoisyTensors(envs.Pendulum):
    def observe(self, state):
        return torch.rand_like(super().observe(state))


class DeafTensors(envs.CartPole):
    def step(self, state, action):
        return super().step(state, torch.zeros_like(action))


class UnseededTensors(envs.CartPole):
    def reset(self, num_envs):
        return super().reset(num_envs) | {"place": torch.tensor(np.random.rand(num_envs)).float()}


class UnpaidGame(BaseParallelWrapper):
    def __init__(self):
        super().__init__(simple_spread_v4.parallel_env())

    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, dict.fromkeys(rewards, 0.0), *rest


def wrapped(label, wrappers, *ids):
    return [(f"{label} in {env}", env, {"wrappers": wrappers}) for env in ids]


PLANTED = {
    "observation_unrelated": [
        *wrapped("random observation", [RandomObservation], "CartPole-v1", "Taxi-v4", "Hopper-v5"),
        ("random observation in tensors", NoisyTensors, {}),
    ],
    "no_signal": [
        *wrapped("reward of 0", [ConstantReward], "CartPole-v1", "Hopper-v5"),
        *wrapped("reward of 1", [partial(ConstantReward, constant=1.0)], "Pendulum-v1"),
        ("reward of 0 in simple_spread", UnpaidGame, {}),
    ],
    "action_ignored": [
        *wrapped("ignored action", [IgnoredAction], "CartPole-v1", "Taxi-v4", "HalfCheetah-v5"),
        *wrapped("ignored action, unseeded,", [IgnoredAction, Unseeded], "Pendulum-v1"),
        ("ignored action in tensors", DeafTensors, {}),
    ],
    "reward_late": [
        *wrapped("5 late", [LateReward], "Pendulum-v1", "CliffWalking-v1", "Hopper-v5"),
        *wrapped("1 late", [partial(LateReward, delay=1)], "HalfCheetah-v5"),
        *wrapped("50 late", [partial(LateReward, delay=50)], "MountainCarContinuous-v0"),
        *wrapped(
            "paid at the end", [partial(LateReward, delay=10**6)], "Pendulum-v1", "CartPole-v1"
        ),
    ],
    "unseeded": [
        *wrapped("unseeded", [Unseeded], "CartPole-v1", "FrozenLake-v1", "Hopper-v5"),
        ("unseeded in tensors", UnseededTensors, {}),
    ],
    "outside_space": wrapped(
        "out of space", [OutOfSpace], "Pendulum-v1", "FrozenLake-v1", "LunarLander-v3"
    ),
}


def cases():
    """Each one's name, environment and settings, and the code of the bug in it."""
    for env, settings in STANDARD:
        yield f"standard {env} {settings.get('backend', '')}".strip(), env, settings, None
    for code, planted in PLANTED.items():
        for name, env, settings in planted:
            yield f"planted {name}", env, settings, code


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="Print each whole diagnosis.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    wrong = 0
    for name, env, settings, bug in cases():
        if options.words and not any(word in name for word in options.words):
            continue
        started = time.perf_counter()
        diagnosis = check(env, seed=options.seed, **settings)
        seconds, codes = time.perf_counter() - started, [f.code for f in diagnosis.findings]
        right = bug in codes if bug else set(codes) == TRUE.get(env, set())
        wrong += not right
        verdict, notes = "ok" if right else "WRONG", len(diagnosis.notes)
        print(
            f"{verdict:5} {name:52} {seconds:4.1f} s  notes: {notes}  {' '.join(codes)}", flush=True
        )
        if options.verbose or not right:
            print(diagnosis, end="\n\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
