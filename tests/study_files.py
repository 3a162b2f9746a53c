"""Writing a small study, and reading what it wrote."""

import csv
import json
from pathlib import Path

SIZES = "data: {num_envs: 2, rollout_steps: 32, total_steps: 128}\nmodel: {update_epochs: 1}\n"


def results(folder="out"):
    with Path(folder, "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def folders(study="out"):
    listed = json.loads(Path(study, "study.json").read_text())["runs"]
    return [Path(study, run["folder"]) for run in listed]


def write_study(text):
    Path("base.yaml").write_text(SIZES)
    Path("study.yaml").write_text(f"base: base.yaml\n{text}")
    return ["study", "study.yaml", "--run_dir=out", "--jobs=2"]
