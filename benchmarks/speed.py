"""Steps per second beside other libraries: interleaved, repeated, and pinned to one core.

python benchmarks/speed.py --peers PEERS_VENV/bin/python --output benchmarks/results/speed.csv
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

from workloads import WARMUP_ROLLOUTS, WORKLOADS

HERE = Path(__file__).resolve().parent
OURS = {
    "ours": ["--model.compile=true"],
    "ours-eager": ["--model.compile=false"],
    "ours-custom": [
        "--model.compile=true",
        "--model.policy_loss=custom_objective.QuadraticPenalty",
    ],
}
# Our rollouts are short, so more of them are timed, to fill about as many seconds as a peer's.
MORE_ROLLOUTS = {"cartpole": 4, "paper": 5}


def our_command(contestant: str, workload: str, folder: Path) -> list[str]:
    load = WORKLOADS[workload]
    rollouts = WARMUP_ROLLOUTS + load.rollouts * (
        1 if contestant == "ours-eager" else MORE_ROLLOUTS.get(workload, 1)
    )
    settings = {
        "data.env_id": load.env_id,
        "data.num_envs": load.num_envs,
        "data.rollout_steps": load.rollout_steps,
        "data.total_steps": rollouts * load.steps,
        "model.update_epochs": load.epochs,
        "model.minibatch_size": load.minibatch_size,
        "model.learning_rate": 3e-4,
        "seed_everything": 0,
        "run_dir": folder,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    config = ["--config=atari"] if workload == "pong" else []
    return [sys.executable, "-m", "ppo_lightning", "fit", *config, *flags, *OURS[contestant]]


def measure(contestant: str, workload: str, peers: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, output = Path(scratch, "run"), Path(scratch, "output")
        if contestant in OURS:
            command = our_command(contestant, workload, folder)
        else:
            python = sys.executable if contestant in ("simulator", "torchrl") else peers
            command = [python, str(HERE / "peers.py"), contestant, workload]
        variables = {
            "OMP_NUM_THREADS": "1",
            "WANDB_MODE": "offline",
            "PYTHONPATH": str(HERE.parent / "examples"),
        }
        began = time.time()
        with output.open("w") as file:
            process = subprocess.Popen(
                command, env=os.environ | variables, cwd=scratch, stdout=file, stderr=file
            )
            _, status, usage = os.wait4(process.pid, 0)
        whole = time.time() - began
        if status:
            sys.exit(f"{contestant} failed on {workload}:\n{output.read_text()}")
        if contestant in OURS:
            with (folder / "metrics.csv").open() as file:
                times = [float(row["time/elapsed"]) for row in csv.DictReader(file)]
        else:
            times = json.loads(
                next(line for line in output.read_text().splitlines() if line.startswith("[1"))
            )
    steady = times[WARMUP_ROLLOUTS - 1 :]
    seconds_each = (steady[-1] - steady[0]) / (len(steady) - 1)
    return {
        "workload": workload,
        "contestant": contestant,
        "steps_per_second": round(WORKLOADS[workload].steps / seconds_each),
        "fixed_seconds": round(whole - seconds_each * len(times), 1),
        "peak_mb": round(usage.ru_maxrss / 1024),
    }


def table(rows: list[dict]) -> str:
    groups: dict[tuple[str, str], list[dict]] = {}
    for row in rows:
        groups.setdefault((row["workload"], row["contestant"]), []).append(row)
    lines = [
        "| Workload | Contestant | Steps/s (range) | Against SB3 | Fixed cost, s | Peak MB |",
        "|---" * 6 + "|",
    ]
    for (workload, contestant), runs in groups.items():
        rates = [run["steps_per_second"] for run in runs]
        baseline = [run["steps_per_second"] for run in groups.get((workload, "sb3"), ())]
        ratio = f"{median(rates) / median(baseline):.2f}" if baseline else ""
        fixed, peak = (median(run[key] for run in runs) for key in ("fixed_seconds", "peak_mb"))
        spread = f"{median(rates):,.0f} ({min(rates):,} to {max(rates):,})"
        lines.append(
            f"| {workload} | {contestant} | {spread} | {ratio} | {fixed:.0f} | {peak:.0f} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", required=True, help="a Python with benchmarks/peers.txt installed"
    )
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["cartpole", "paper", "wide"]
    )
    everyone = [*OURS, "sb3", "sbx", "torchrl", "simulator"]
    parser.add_argument(
        "--contestants", nargs="+", choices=everyone, default=["ours", "sb3", "simulator"]
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a CSV file for every run's figures")
    arguments = parser.parse_args()

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rows = []
    for workload, _, contestant in product(
        arguments.workloads, range(arguments.repeats), arguments.contestants
    ):
        rows.append(measure(contestant, workload, str(Path(arguments.peers).absolute())))
        print(rows[-1], file=sys.stderr, flush=True)
    if arguments.output:
        with arguments.output.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    print(table(rows))


if __name__ == "__main__":
    main()
