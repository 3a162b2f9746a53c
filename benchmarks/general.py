"""The general config beside Stable-Baselines3's defaults, each evaluated over 100 greedy episodes.

python benchmarks/general.py ours runs/general    # after: ppo-lightning study studies/general
peers/bin/python benchmarks/general.py sb3 --seeds 3

Rows that are not run again are kept.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import yaml
from timing import HERE, replace_rows

STUDY = yaml.safe_load((HERE.parent / "configs/studies/general.yaml").read_text())
STEPS, EPISODES = 500_000, 100
#: CliffWalking has no limit of its own, and a greedy policy may never leave a cell.
LONGEST_EPISODE = 1000
Trained = tuple[str, int, Callable]


def ours(options: argparse.Namespace) -> Iterator[Trained]:
    from ppo_lightning import load_policy

    for run in json.loads((options.study / "study.json").read_text())["runs"]:
        policy = load_policy(options.study / run["folder"] / "checkpoints/last.ckpt")
        yield run["env_id"], run["seed"], policy.predict


def sb3(options: argparse.Namespace) -> Iterator[Trained]:
    from stable_baselines3 import PPO

    for seed in options.seeds:
        for env_id in options.envs:
            model = PPO("MlpPolicy", env_id, seed=seed).learn(STEPS)
            yield (
                env_id,
                seed,
                lambda seen, model=model: model.predict(seen, deterministic=True)[0][()],
            )


def play(env_id: str, predict: Callable, seed: int) -> float:
    env = gym.wrappers.TimeLimit(gym.make(env_id), LONGEST_EPISODE)
    (observation, _), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(predict(observation))
        total, done = total + float(reward), terminated or truncated
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["ours", "sb3"])
    parser.add_argument("study", type=Path, nargs="?", default=Path("runs/general"))
    parser.add_argument("--envs", nargs="+", default=STUDY["envs"])
    parser.add_argument("--seeds", nargs="+", type=int, default=STUDY["seeds"])
    options = parser.parse_args()
    for env_id, seed, predict in {"ours": ours, "sb3": sb3}[options.library](options):
        mean = fmean(play(env_id, predict, 10_000 + episode) for episode in range(EPISODES))
        row = {"variant": options.library, "env_id": env_id, "seed": seed, "return": round(mean, 2)}
        print(row, flush=True)
        replace_rows(HERE / "results/general_evaluated.csv", [row])


if __name__ == "__main__":
    main()
