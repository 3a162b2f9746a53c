"""Train on a shipped task with a set or a graph, and play held-out instances beside simple rules.

python benchmarks/sets.py tour --seeds 1 2 3
python benchmarks/sets.py tour --seeds 1 --padded
python benchmarks/sets.py tour --rules
"""

import argparse
import csv
import time
from functools import partial
from itertools import combinations
from pathlib import Path

import gymnasium as gym
import numpy as np
from lightning.pytorch import Trainer, seed_everything
from scipy.optimize import LinearConstraint, milp
from scipy.sparse.csgraph import connected_components

from ppo_lightning import ActorCritic, GymRollouts, Policy, from_config
from ppo_lightning.envs import JobShop, Tour

RESULTS = Path(__file__).parent / "results/sets.csv"
#: Instance ``i`` is ``reset(seed=HELD_OUT + i)``. Training starts from other seeds.
HELD_OUT, INSTANCES = 7_000_000, 500
#: The first size is the one that is trained on.
SIZES = {
    "tour": {"10": partial(Tour, 10), "20": partial(Tour, 20)},
    "job_shop": {"6x6": partial(JobShop, 6, 6), "12x6": partial(JobShop, 12, 6)},
}
#: A dispatching rule starts the waiting operation ``[job, at]`` that has the lowest of these.
RULES = {
    "shortest operation": lambda shop, job, at: shop.duration[job, at],
    "longest operation": lambda shop, job, at: -shop.duration[job, at],
    "most work left": lambda shop, job, at: -shop.work_left[job, at],
    "most work after": lambda shop, job, at: shop.duration[job, at] - shop.work_left[job, at],
    "most operations left": lambda shop, job, at: at,
    "first come": lambda shop, job, at: shop.job_free[job],
    "work done over work left": lambda shop, job, at: (
        shop.duration[job, : at + 1].sum() / shop.work_left[job, at]
    ),
}


class Padded(gym.Wrapper):
    """The same items in a ``Box``, each with a flag that it is there. Edges are left out."""

    def __init__(self, env):
        super().__init__(env)
        most, features = self._items(env.reset(seed=0)[0]).shape
        is_tour = isinstance(env, Tour)
        self.most = most if is_tour else env.jobs * env.machines
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.most, features + 1))
        self.action_space = gym.spaces.Discrete(self.most)

    def reset(self, **settings):
        return self._padded(*self.env.reset(**settings))

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._padded(observation, info)
        return observation, reward, terminated, truncated, info

    def _items(self, observation):
        return getattr(observation, "nodes", observation)

    def _padded(self, observation, info):
        items = self._items(observation)
        box, mask = np.zeros(self.observation_space.shape, np.float32), np.zeros(self.most, bool)
        box[: len(items), :-1], box[: len(items), -1] = items, 1
        mask[: len(items)] = info.get("action_mask", True)
        return box, {"action_mask": mask}


def costs(make, choose, first=HELD_OUT):
    """Plays all instances side by side. ``choose`` takes lists, and gives an action for each."""
    envs, totals = [make() for _ in range(INSTANCES)], np.zeros(INSTANCES)
    live = {at: env.reset(seed=first + at) for at, env in enumerate(envs)}
    while live:
        actions = choose([envs[at] for at in live], *map(list, zip(*live.values(), strict=True)))
        for at, action in zip(list(live), actions, strict=True):
            observation, reward, over, _, info = envs[at].step(action)
            totals[at], live[at] = totals[at] - reward, (observation, info)
            if over:
                del live[at]
    return totals


def greedy(policy, _, observations, infos):
    masks = [info["action_mask"] for info in infos] if "action_mask" in infos[0] else None
    return policy.predict_batch(observations, action_mask=masks)


def nearest(_, observations, infos):
    return [cities[:, 2].argmin() for cities in observations]


def dispatch(rule, shops, *_):
    jobs = [min(shop.queue, key=lambda job: rule(shop, job, shop.begun[job])) for shop in shops]
    return [shop.is_left[:job].sum() for shop, job in zip(shops, jobs, strict=True)]


def shortest_tour(env, seed):
    """Exactly: an integer program, to which each loop that misses a city adds a constraint."""
    env.reset(seed=seed)
    a, b = np.array(list(combinations(range(env.cities), 2))).T
    city = np.arange(env.cities)[:, None]
    limits = [LinearConstraint((a == city) | (b == city), 2, 2)]
    while True:
        best = milp(env.ways[a, b, 2], constraints=limits, integrality=1, bounds=(0, 1))
        used = np.zeros((env.cities, env.cities))
        used[a, b] = best.x > 0.5
        loops, loop = connected_components(used, directed=False)
        if loops == 1:
            return best.fun
        for own in (loop == number for number in range(loops)):
            limits.append(LinearConstraint(own[a] & own[b], 0, own.sum() - 1))


def rule_costs(task, make):
    if task == "job_shop":
        return {name: costs(make, partial(dispatch, rule)) for name, rule in RULES.items()}
    optimum = [shortest_tour(make(), HELD_OUT + at) for at in range(INSTANCES)]
    return {"nearest neighbour": costs(make, nearest), "optimum": np.array(optimum)}


def train(task, seed, padded):
    seed_everything(seed)
    model, data = from_config(task)
    sizes = SIZES[task]
    if padded:
        size, make = next(iter(sizes.items()))
        sizes = {size: lambda: Padded(make())}
        shape = {name: getattr(data, name) for name in ("num_envs", "rollout_steps", "total_steps")}
        model.agent, data = ActorCritic(), GymRollouts(sizes[size], **shape)
    started = time.process_time()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", devices=1, **quiet).fit(model, data)
    minutes, policy = (time.process_time() - started) / 60, Policy(model.agent, model.spaces)
    for size, env in sizes.items():
        method = "padded Box" if padded else "ppo"
        write(task, size, method, costs(env, partial(greedy, policy)), seed, f"{minutes:.1f}")


def write(task, size, method, found, seed="", minutes=""):
    error = found.std(ddof=1) / len(found) ** 0.5
    row = {"task": task, "size": size, "method": method, "seed": seed, "cpu_minutes": minutes}
    row |= {"mean_cost": f"{found.mean():.4f}", "standard_error": f"{error:.4f}"}
    with RESULTS.open("a", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)
    print(row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=SIZES)
    parser.add_argument("--seeds", type=int, nargs="*", default=[])
    parser.add_argument("--padded", action="store_true", help="a Box under the default network")
    parser.add_argument("--rules", action="store_true", help="play the simple rules")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        train(arguments.task, seed, arguments.padded)
    for size, make in SIZES[arguments.task].items() if arguments.rules else ():
        for name, found in rule_costs(arguments.task, make).items():
            write(arguments.task, size, name, found)
