"""Kills a run at random moments, resumes it each time, and compares it with an unbroken run.

python benchmarks/kills.py --kills 20
"""

import argparse
import csv
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

FIT = [sys.executable, "-m", "ppo_lightning", "fit", "--config=mujoco", "--data.env_id=Hopper-v5"]
FIT += ["--data.num_envs=4", "--data.rollout_steps=64", "--model.policy_loss=AdaptiveKLLoss"]
FIT += ["--model.update_epochs=2", "--seed_everything=0", "--resume=auto"]


def rows(run: Path) -> list[dict[str, str]]:
    with (run / "metrics.csv").open(newline="") as file:
        return [{k: v for k, v in row.items() if "time/" not in k} for row in csv.DictReader(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    arguments, flags = parser.parse_known_args()
    chance = random.Random(0)
    os.environ["WANDB_MODE"] = "offline"
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        # Frequent saves, so that some kills land inside one.
        command = [
            *FIT,
            f"--data.total_steps={arguments.kills * 3000}",
            "--checkpoint_seconds=0.2",
            *flags,
        ]
        for kill in range(arguments.kills):
            process = subprocess.Popen(
                [*command, f"--run_dir={broken}"],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            # The clock starts with training; most of a short life would otherwise be imports.
            began, metrics = time.time(), broken / "metrics.csv"
            while process.poll() is None and not (
                metrics.exists() and metrics.stat().st_mtime > began
            ):
                time.sleep(0.01)
            time.sleep(chance.uniform(0, 1))
            number = signal.SIGTERM if kill % 2 else signal.SIGKILL
            process.send_signal(number)
            print(f"{number.name}: exit {process.wait()}, {len(rows(broken))} rows", flush=True)
            if process.returncode not in (-number, 128 + number):
                sys.exit("the run ended before the signal, or failed")
        for run in (broken, whole):
            subprocess.run([*command, f"--run_dir={run}"], check=True, capture_output=True)
        weights = [
            torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in (whole, broken)
        ]
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        if rows(whole) != rows(broken):
            sys.exit("the metrics differ")
        print(f"The weights and all {len(rows(whole))} rows of metrics are equal.")


if __name__ == "__main__":
    main()
