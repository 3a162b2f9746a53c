"""Reduce a study's folder to the two small CSV files that the docs are drawn from.

python benchmarks/publish.py runs/objectives

Rows of runs that the folder lacks are kept, so a study can be published in parts.
"""

import argparse
from pathlib import Path

import numpy as np
from timing import HERE, KEY, replace_rows

from ppo_lightning.reports.runs import RETURN, read_runs

RESULTS = HERE / "results"
POINTS = 25
COST = "episode/cost"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    folder = parser.parse_args().study
    finals, curves = [], []
    for run in read_runs([folder]):
        if not run.counts:
            continue
        name = {column: getattr(run, column) for column in KEY}
        outcome = {"final_return": round(run.final_return, 2), "status": run.status}
        costs = {"cost": run.metrics[COST]} if COST in run.metrics else {}
        outcome |= {f"final_{key}": round(values[-1], 2) for key, values in costs.items()}
        finals.append(name | outcome | {"random_return": round(run.random_return, 2)})
        known = np.flatnonzero(np.isfinite(run.metrics[RETURN]))
        for row in np.unique(known[np.linspace(0, len(known) - 1, POINTS).round().astype(int)]):
            steps, value = run.metrics["env_steps"][row], run.metrics[RETURN][row]
            point = {"env_steps": int(steps), "return": round(value, 2)}
            curves.append(name | point | {k: round(v[row], 1) for k, v in costs.items()})
    if not finals:
        raise SystemExit(f"no run in {folder} has ended")
    replace_rows(RESULTS / f"{folder.name}.csv", finals)
    replace_rows(RESULTS / f"{folder.name}_curves.csv", curves)


if __name__ == "__main__":
    main()
