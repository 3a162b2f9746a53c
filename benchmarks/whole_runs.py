"""Wall time of whole runs on one core, from a cold start, beside Stable-Baselines3.

python benchmarks/whole_runs.py cartpole --peers PEERS_VENV/bin/python
python benchmarks/whole_runs.py cheetah --peers PEERS_VENV/bin/python --repeats 1

cartpole trains for 100,000 steps with equal settings. cheetah stops when the mean of the last 100
episodes reaches 3000, with mujoco_basic against the RL Zoo's tuned settings.
"""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean

from timing import FIT, read_rows, timed, write_rows

TARGET, FIRST_SEED = 3000, 4
STOP_AT_TARGET = {
    "class_path": "EarlyStopping",
    "init_args": {
        "monitor": "episode/return",
        "mode": "max",
        "stopping_threshold": TARGET,
        "patience": 10**6,
        "strict": False,
        "check_finite": False,
    },
}
OURS = {
    "cartpole": ["--config=cartpole"],
    "cheetah": ["--config=mujoco_basic", f"--trainer.callbacks+={json.dumps(STOP_AT_TARGET)}"],
}


def train_sb3(task: str, seed: int) -> None:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def recent() -> float:
        return fmean([episode["r"] for episode in model.ep_info_buffer] or [0])

    if task == "cartpole":
        env = VecNormalize(make_vec_env("CartPole-v1", 8), norm_reward=False)
        settings = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8}
        settings["learning_rate"] = lambda left: 1e-3 * left
        model = PPO("MlpPolicy", env, n_epochs=20, gamma=0.98, seed=seed, **settings)
        model.learn(100_000)
    else:  # from hyperparams/ppo.yml in DLR-RM/rl-baselines3-zoo
        env = VecNormalize(make_vec_env("HalfCheetah-v5", 1), gamma=0.98)
        settings = {"n_steps": 512, "batch_size": 64, "gae_lambda": 0.92, "clip_range": 0.1}
        settings |= {"learning_rate": 2.0633e-5, "ent_coef": 0.000401762, "vf_coef": 0.58096}
        network = {"net_arch": [256, 256], "activation_fn": torch.nn.ReLU}
        settings["policy_kwargs"] = network | {"log_std_init": -2, "ortho_init": False}
        model = PPO(
            "MlpPolicy", env, n_epochs=20, gamma=0.98, max_grad_norm=0.8, seed=seed, **settings
        )
        model.learn(1_000_000, callback=lambda *_: model.num_timesteps % 512 or recent() < TARGET)
    print(json.dumps({"env_steps": model.num_timesteps, "episode/return": recent()}))


def measure(contestant: str, task: str, seed: int, peers: Path) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if contestant == "ours":
            command = [*FIT, *OURS[task], f"--seed_everything={seed}", "--run_dir=run"]
            run = timed(command, folder, TORCHINDUCTOR_CACHE_DIR=str(folder / "cache"))
            last = read_rows(folder / "run" / "metrics.csv")[-1]
        else:
            script = str(Path(__file__).resolve())
            run = timed([str(peers.absolute()), script, task, f"--sb3_seed={seed}"], folder)
            last = json.loads(run.output.splitlines()[-1])
    return {
        "contestant": contestant,
        "seed": seed,
        "seconds": round(run.seconds, 1),
        "peak_mb": run.peak_mb,
        "env_steps": int(last["env_steps"]),
        "return": round(float(last["episode/return"]), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=OURS)
    parser.add_argument("--peers", type=Path, default=sys.executable)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path)
    parser.add_argument("--sb3_seed", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.sb3_seed is not None:
        return train_sb3(arguments.task, arguments.sb3_seed)
    rows = []
    for repeat, contestant in product(range(arguments.repeats), ("ours", "sb3")):
        rows.append(measure(contestant, arguments.task, FIRST_SEED + repeat, arguments.peers))
        print(rows[-1], flush=True)
        if arguments.output:
            write_rows(arguments.output, rows)


if __name__ == "__main__":
    main()
