"""Gymnasium's three planar MuJoCo tasks, with their rewards worked out for all copies at once.

Gymnasium spends up to a third of each step on NumPy calls for one small row. The simulators, their
resets and their constants stay Gymnasium's own, and the transitions are equal bit for bit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_lightning.rollouts.environments import Ending
from ppo_lightning.rollouts.in_process import InProcess
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.spaces import Arrays, Spaces

TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
# Hopper and Walker2d observe no joint as moving faster than this.
FASTEST = 10


def in_process(
    make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str] = (), first: int = 0
) -> InProcess:
    """Any argument, wrapper or ``info`` key leaves the stepping to Gymnasium."""
    unchanged = make.env_id in TASKS and not (make.env_kwargs or make.wrappers or info_keys)
    return (PlanarMujoco if unchanged else InProcess)(make, spaces, num_envs, info_keys, first)


class PlanarMujoco(InProcess):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        import mujoco

        self.advance = mujoco.mj_step
        simulators: list[Any] = [env.unwrapped for env in self.envs]
        self.task = simulators[0]
        self.engines = [(s.data.ctrl, s.model, s.data) for s in simulators]
        # Views of the engines' own memory, which resetting and restoring write into.
        self.positions = [s.data.qpos[:1] for s in simulators]
        self.states = [part for s in simulators for part in (s.data.qpos, s.data.qvel)]
        self.dt, self.joints = self.task.dt, self.task.model.nq
        self.healthy_range = _healthy_range(self.task)

    def step(self, actions: Arrays) -> list[Ending]:
        task, action, frames = self.task, actions["action"], self.task.frame_skip
        before = np.concatenate(self.positions)
        for index, (control, model, data) in enumerate(self.engines):
            control[:] = action[index]
            try:
                self.advance(model, data, frames)
            except Exception as error:
                raise self._failure(index, "step", error) from error
        state = np.concatenate(self.states).reshape(self.num_envs, -1)

        reward = task._forward_reward_weight * ((state[:, 0] - before) / self.dt)
        fallen = [False] * self.num_envs
        if self.healthy_range is not None:
            low, high = self.healthy_range
            watched = state[:, 1 : len(low) + 1]
            healthy = ((low < watched) & (watched < high)).all(1)
            reward += healthy * task._healthy_reward
            fallen = (~healthy).tolist()
            speeds = state[:, self.joints :]
            np.minimum(np.maximum(speeds, -FASTEST, out=speeds), FASTEST, out=speeds)
        reward -= task._ctrl_cost_weight * np.add.reduce(action * action, 1)
        self.reward[:] = reward
        self.observation["observation"][:] = state[:, 1:]

        endings = []
        limits: list[Any] = self.envs
        for index, earned in enumerate(reward.tolist()):
            self.returns[index] += earned
            self.lengths[index] += 1
            limit = limits[index]
            limit._elapsed_steps += 1
            if fallen[index] or limit._elapsed_steps >= limit._max_episode_steps:
                endings.append(self._end_episode(index, state[index, 1:], fallen[index]))
        return endings


def _healthy_range(task: Any) -> np.ndarray | None:
    """Open bounds on height, angle and Hopper's remaining state. None if it cannot fall."""
    if not hasattr(task, "_healthy_z_range"):
        return None
    bounds = [task._healthy_z_range, task._healthy_angle_range]
    if hasattr(task, "_healthy_state_range"):  # which is wider than the angle's
        bounds += [task._healthy_state_range] * (task.model.nq + task.model.nv - 3)
    return np.array(bounds).T
