"""Print the scores of published studies, on the scale and with the intervals of a report.

python benchmarks/scores.py objectives [additions]

A task's seed counts only if every variant has run it.
"""

import argparse
from collections import Counter

import numpy as np
from timing import HERE, read_rows

from ppo_lightning.reports.runs import RETURN, Run
from ppo_lightning.reports.scores import Estimate, compare


def as_run(row: dict[str, str]) -> Run:
    return Run(
        row["variant"],
        row["env_id"],
        int(row["seed"]),
        row["status"],
        metrics={RETURN: np.array([float(row["final_return"])])},
        random_return=float(row["random_return"]),
    )


def shown(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    interval = "" if estimate.low is None else f" ({estimate.low:.2f} to {estimate.high:.2f})"
    return f"{estimate.value:.2f}{interval}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+")
    paths = [HERE / "results" / f"{study}.csv" for study in parser.parse_args().studies]
    runs = [as_run(row) for path in paths for row in read_rows(path)]
    variants = len({run.variant for run in runs})
    done = Counter((run.env_id, run.seed) for run in runs)
    runs = [run for run in runs if done[run.env_id, run.seed] == variants]
    if not runs:
        raise SystemExit("no task and seed has been run with every variant")
    comparison = compare(runs)
    print(f"{len(runs)} runs of {', '.join(sorted({run.env_id for run in runs}))}\n")
    print("| Variant | Score | Against the first |\n|---|---|---|")
    for name, score in comparison.score.items():
        print(f"| {name} | {shown(score)} | {shown(comparison.difference.get(name))} |")


if __name__ == "__main__":
    main()
