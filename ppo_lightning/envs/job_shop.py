"""Job-shop scheduling: a graph to observe, and a masked ``Pick`` to act with."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import GraphInstance

from ppo_lightning.errors import require_range
from ppo_lightning.spaces import Pick

Step = tuple[GraphInstance, float, bool, bool, dict[str, Any]]
NEXT_IN_JOB, SAME_MACHINE = range(2)


class JobShop(gym.Env[GraphInstance, np.int64]):
    """Each job visits every machine, in a random order, for 1 to 99 units of time on each.

    Whenever a machine is free and several jobs wait for it, the action picks one. The return is
    minus the makespan, in hundreds, and is paid as a lower bound on it rises.

    A node is an operation that has not begun. An edge leads to the next one of its job, or to
    another on its machine.

    Args:
        jobs: How many jobs there are.
        machines: How many machines there are.
    """

    def __init__(self, jobs: int = 6, machines: int = 6) -> None:
        require_range("jobs", jobs, 2)
        require_range("machines", machines, 1)
        self.jobs, self.machines = jobs, machines
        node = gym.spaces.Box(0, np.inf, (7,))
        self.observation_space = gym.spaces.Graph(node, gym.spaces.Discrete(2))
        self.action_space = Pick()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[GraphInstance, dict[str, Any]]:
        super().reset(seed=seed)
        shape = self.jobs, self.machines
        #: These have a row for each job, and a column for each of its operations.
        self.duration = self.np_random.integers(1, 100, shape)
        self.machine = self.np_random.random(shape).argsort(1)
        self.work_left = self.duration[:, ::-1].cumsum(1)[:, ::-1]
        self.is_left = np.ones(shape, bool)
        self.links, self.kinds = self._edges()
        self.begun, self.job_free = [0] * self.jobs, [0] * self.jobs
        self.machine_free, self.paid = [0] * self.machines, 0
        self._find_queue()
        return self._observe()[:2]

    def step(self, action: np.int64) -> Step:
        job = int(np.flatnonzero(self.is_left)[action]) // self.machines
        if job not in self.queue or action != self.is_left[:job].sum():
            raise ValueError(f"operation {action} is not waiting; obey info['action_mask']")
        self._begin(job)
        self._find_queue()
        while len(self.queue) == 1:  # there is no choice to make
            self._begin(self.queue[0])
            self._find_queue()
        observation, info, bound = self._observe()
        reward, self.paid = (self.paid - bound) / 100, bound
        return observation, reward, not self.queue, False, info

    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        number, machine = np.arange(self.machine.size), self.machine.ravel()
        early = number.reshape(self.machine.shape)[:, :-1].ravel()
        shared = np.argwhere((machine[:, None] == machine) & (number[:, None] != number))
        links = np.concatenate([np.stack([early, early + 1], 1), shared])
        return links, np.repeat([NEXT_IN_JOB, SAME_MACHINE], [len(early), len(shared)])

    def _begin(self, job: int) -> None:
        at = job, self.begun[job]
        end = self.now + int(self.duration[at])
        self.job_free[job] = self.machine_free[self.machine[at]] = end
        self.is_left[at], self.begun[job] = False, self.begun[job] + 1

    def _find_queue(self) -> None:
        """The jobs that wait for the machine that can start soonest."""
        starts = {}
        for job, begun in enumerate(self.begun):
            if begun < self.machines:
                machine = self.machine.item(job, begun)
                starts[job] = max(self.job_free[job], self.machine_free[machine]), machine
        first = min(starts.values(), default=(max(self.job_free), 0))
        self.now, self.queue = first[0], [job for job in starts if starts[job] == first]

    def _observe(self) -> tuple[GraphInstance, dict[str, Any], int]:
        left = self.is_left
        duration, machine, work = self.duration[left], self.machine[left], self.work_left[left]
        job_wait = np.maximum(np.array(self.job_free) - self.now, 0)
        machine_wait = np.maximum(np.array(self.machine_free) - self.now, 0)
        job_end = job_wait + (self.duration * left).sum(1)
        machine_end = machine_wait + np.bincount(machine, duration, self.machines)
        horizon = int(max(job_end.max(), machine_end.max()))
        waiting = np.zeros_like(left)
        waiting[self.queue, [self.begun[job] for job in self.queue]] = True
        own_end = job_end[left.nonzero()[0]]
        # Long times are shares of the time that is left, so that they mean the same at any size.
        shares = np.array([work, own_end, machine_end[machine]]) / max(horizon, 1)
        times = np.array([duration, np.minimum(own_end - work, 200), machine_wait[machine]]) / 100
        nodes = np.vstack([times, shares, waiting[left]]).T.astype(np.float32)
        flat = left.ravel()
        kept = flat[self.links[:, 0]] & flat[self.links[:, 1]]
        graph = GraphInstance(nodes, self.kinds[kept], (flat.cumsum() - 1)[self.links[kept]])
        return graph, {"action_mask": waiting[left]}, self.now + horizon
