"""Running a command on chosen cores, and keeping the figures."""

import csv
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
FIT = [sys.executable, "-m", "ppo_lightning", "fit"]
KEY = ("variant", "env_id", "seed")
CORES = sorted(os.sched_getaffinity(0), reverse=True)


class Timed(NamedTuple):
    seconds: float
    peak_mb: int
    output: str


def timed(command: list[str], folder: Path, cores: Sequence[int] = CORES[:1], **variables) -> Timed:
    variables |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline"}
    variables["PYTHONPATH"] = str(HERE.parent / "examples")
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
    began, output = time.time(), folder / "output"
    with output.open("w") as file:
        process = subprocess.Popen(
            pinned, env=os.environ | variables, cwd=folder, stdout=file, stderr=file
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{output.read_text()}")
    return Timed(time.time() - began, round(usage.ru_maxrss / 1024), output.read_text())


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def write_rows(path: Path, rows: list[dict]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def replace_rows(path: Path, rows: list[dict]) -> None:
    """Rows of other runs are kept, and so is the order of variants: the first is the baseline."""

    def key(row: dict) -> tuple[str, ...]:
        return tuple(str(row[name]) for name in KEY)

    fresh = set(map(key, rows))
    old = read_rows(path) if path.exists() else []
    variants = list(dict.fromkeys(row["variant"] for row in old + rows))
    merged = [row for row in old if key(row) not in fresh] + rows
    write_rows(path, sorted(merged, key=lambda row: variants.index(row["variant"])))
