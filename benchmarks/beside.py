"""This checkout's steady speed beside another's, such as the last release's.

python benchmarks/beside.py PATH_OF_THE_OTHER

Both run through ``fit`` on one core, and take turns of about half a second. Each turn is timed in
CPU seconds, so a machine that is shared or slows down affects both alike. Any further flags go to
this checkout's ``fit`` alone.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

from lightning.pytorch import Callback, Trainer
from speed import our_command
from timing import CORES, FIT, HERE, write_rows
from workloads import WARMUP_ROLLOUTS, WORKLOADS

TURN_SECONDS, MARK = 0.5, "seconds for each step:"
COMPILED = ["cartpole", "paper", "wide", "tensor", "tensor_wide"]
EAGER = ["cartpole", "tensor", "pong"]
CONFIGS = ["tictactoe", "spread", "navigation", "memory"]
CASES = {name: ("ours", name) for name in COMPILED}
CASES |= {f"{name}-eager": ("ours-eager", name) for name in EAGER}
CASES |= {name: ("config", name) for name in CONFIGS}


class TakeTurns(Callback):
    """Trains for one turn for each line on its standard input, and stops when that closes."""

    began = steps = None

    def on_train_epoch_start(self, trainer: Trainer, module) -> None:
        if trainer.current_epoch < WARMUP_ROLLOUTS:
            return
        if self.began is None:
            print(MARK, 0, flush=True)
        elif (seconds := time.process_time() - self.began) >= TURN_SECONDS:
            print(MARK, seconds / (module.env_steps - self.steps), flush=True)
        else:
            return
        trainer.should_stop = not sys.stdin.readline()
        self.began, self.steps = time.process_time(), module.env_steps


def start(checkout: Path, case: str, folder: Path, flags: list[str]) -> subprocess.Popen:
    contestant, name = CASES[case]
    if name in WORKLOADS:
        command = our_command(contestant, name, folder)
    else:
        command = [*FIT, f"--config={name}", "--model.compile=false", f"--run_dir={folder}"]
    command += ["--data.total_steps=1000000000", "--trainer.callbacks+=beside.TakeTurns"]
    variables = {"PYTHONPATH": f"{checkout}{os.pathsep}{HERE}", "WANDB_MODE": "offline"}
    return subprocess.Popen(
        [*command, "--report=false", "--seed_everything=0", *flags],
        cwd=folder.parent,
        env=os.environ | variables | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, CORES[:1]),
    )


def turn_of(run: subprocess.Popen) -> float:
    return next(float(line[len(MARK) :]) for line in run.stdout if line.startswith(MARK))


def measure(other: Path, case: str, turns: int, own_flags: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        runs, seconds = [], ([], [])
        for name, checkout, flags in (("ours", HERE.parent, own_flags), ("other", other, [])):
            runs.append(start(checkout, case, Path(scratch, name), flags))
            turn_of(runs[-1])  # it has warmed up
        for _ in range(turns):
            for run, taken in zip(runs, seconds, strict=True):
                print(file=run.stdin, flush=True)
                taken.append(turn_of(run))
        for run in runs:
            run.communicate()
    low, middle, high = quantiles(theirs / ours for ours, theirs in zip(*seconds, strict=True))
    ratios = {"ratio": middle, "lower_quartile": low, "upper_quartile": high}
    rates = {"ours": 1 / median(seconds[0]), "other": 1 / median(seconds[1])}
    rounded = {key: round(rate) for key, rate in rates.items()}
    return {"case": case, "turns": turns} | rounded | {k: round(v, 3) for k, v in ratios.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--output", type=Path)
    (arguments, own_flags), rows = parser.parse_known_args(), []
    for case in arguments.cases:
        rows.append(measure(arguments.other.absolute(), case, arguments.turns, own_flags))
        print(rows[-1], flush=True)
        if arguments.output:
            write_rows(arguments.output, rows)
