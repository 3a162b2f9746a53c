"""What each further short run costs in a study, and as a command of its own.

python benchmarks/study_overhead.py

The overhead is a run's share of the wall time, less the time of its rollouts at the steady rate.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from timing import FIT, HERE, read_rows, timed, write_rows

RUNS = 4
STUDY = [sys.executable, "-m", "ppo_lightning", "study", "short.yaml"]


def training_seconds(metrics: Path) -> float:
    rows = read_rows(metrics)
    rate = median(float(row["time/steps_per_second"]) for row in rows)
    return float(rows[-1]["env_steps"]) / rate


def measure(compiled: str) -> dict:
    flags = ["--data.total_steps=4096", f"--model.compile={compiled}", "--report=false"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        study = f"base: cartpole\nenvs: [CartPole-v1]\nseeds: {list(range(RUNS + 1))}\n"
        (folder / "short.yaml").write_text(study + "variants: {only: {}}\n")
        fits = [[*FIT, "--config=cartpole", *flags, f"--run_dir={index}"] for index in range(3)]
        _, *alone = (timed(command, folder).seconds for command in fits)  # one fills the cache
        one = timed([*STUDY, *flags, "--seeds=0", "--run_dir=one"], folder).seconds
        many = timed([*STUDY, *flags, "--run_dir=many"], folder).seconds
        training = fmean(map(training_seconds, folder.rglob("metrics.csv")))
    seconds = {"command": fmean(alone) - training, "study": (many - one) / RUNS - training}
    return {"compile": compiled} | {key: round(value, 1) for key, value in seconds.items()}


if __name__ == "__main__":
    results = [measure(compiled) for compiled in ("false", "true")]
    write_rows(HERE / "results/study_overhead.csv", results)
    print(*results, sep="\n")
