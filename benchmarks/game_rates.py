"""Training's rate in each shipped game, as a share of the game's own under random actions.

python benchmarks/game_rates.py

Both count agents' actions, on one core, in turns. In self-play, training also counts only the
learner's, so its opponents are switched off.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from timing import FIT, HERE, read_rows, timed, write_rows

SECONDS, TURNS = 5, 2


def spread():
    from mpe2 import simple_spread_v4

    env, random = simple_spread_v4.parallel_env(), np.random.default_rng(0)
    while True:
        env.reset()
        while env.agents:
            env.step(dict(zip(env.agents, random.integers(5, size=3), strict=True)))
            yield 3


def tictactoe():
    from pettingzoo.classic import tictactoe_v3

    env, random = tictactoe_v3.env(), np.random.default_rng(0)
    while True:
        env.reset()
        while not (last := env.last())[2]:
            legal = np.flatnonzero(last[0]["action_mask"])
            env.step(legal[random.integers(len(legal))])
            yield 1


def navigation():
    import vmas

    env = vmas.make_env("navigation", num_envs=256, n_agents=3, max_steps=100)
    while True:
        env.reset()
        for _ in range(100):
            env.step(env.get_random_actions())
            yield 3 * 256


#: Each game alone, and flags for a short run of its config.
GAMES = {
    "spread": (spread, ["--data.total_steps=36000"]),
    "tictactoe": (tictactoe, ["--data.total_steps=30000", "--data.opponents=null"]),
    "navigation": (navigation, ["--data.total_steps=240000"]),
}


def alone(name: str) -> float:
    steps, actions = GAMES[name][0](), 0
    next(steps)
    began = time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        actions += next(steps)
    return actions / (time.perf_counter() - began)


def compare(name: str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        game = float(timed([sys.executable, __file__, name], folder).output.split()[-1])
        timed([*FIT, f"--config={name}", *GAMES[name][1], "--run_dir=run"], folder)
        _, first, *_, last = read_rows(folder / "run/metrics.csv")
    steps, seconds = (float(last[key]) - float(first[key]) for key in ("env_steps", "time/elapsed"))
    return {"config": name, "game": round(game), "training": round(steps / seconds)}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(alone(sys.argv[1]))
    else:
        rows = [compare(name) for _ in range(TURNS) for name in GAMES]
        write_rows(HERE / "results/game_rates.csv", rows)
        for name in GAMES:
            shares = [row["training"] / row["game"] for row in rows if row["config"] == name]
            print(f"{name}: {median(shares):.0%}")
