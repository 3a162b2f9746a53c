"""What a second core gives, and the cost of a step with ten times the environments or rollout.

python benchmarks/scaling.py
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median

from speed import measure
from timing import CORES, write_rows

RATES = ("steps_per_second", "best_stretch")


def rates(contestant: str, workload: str, cores: list[int] = CORES[:1]) -> dict[str, int]:
    run = measure(contestant, workload, cores=cores)
    return {key: run[key] for key in RATES}


def two_simulators() -> dict[str, int]:
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(lambda core: rates("simulator", "wide-long", [core]), CORES[:2]))
    return {key: sum(one[key] for one in both) for key in RATES}


CASES = {
    "one simulator": lambda: rates("simulator", "wide-long"),
    "two simulators": two_simulators,
    "one core": lambda: rates("ours", "wide-long"),
    "two processes": lambda: rates("ours-ddp", "wide-long", CORES[:2]),
    "two workers": lambda: rates("ours-workers", "wide-long", CORES[:2]),
    "cartpole": lambda: rates("ours", "cartpole"),
    "10x environments": lambda: rates("ours", "cartpole-10x-envs"),
    "10x rollout": lambda: rates("ours", "cartpole-10x-rollout"),
}


def summarize(rows: list[dict], key: str) -> None:
    print(f"{key}:")
    medians = {}
    for case in dict.fromkeys(row["case"] for row in rows):
        own = [row[key] for row in rows if row["case"] == case]
        medians[case] = median(own)
        print(f"  {case}: {medians[case]:,.0f} ({min(own):,} to {max(own):,})")
    if {"one simulator", "two simulators", "one core"} <= medians.keys():
        bare = medians["two simulators"] / medians["one simulator"] - 1
        for case in sorted({"two processes", "two workers"} & medians.keys()):
            gain = medians[case] / medians["one core"] - 1
            print(f"  {case} gain {gain:.0%}: {gain / bare:.0%} of the simulators' {bare:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows = [
        {"case": case, **CASES[case]()}
        for _, case in product(range(arguments.repeats), arguments.cases)
    ]
    if arguments.output:
        write_rows(arguments.output, rows)
    for key in RATES:
        summarize(rows, key)


if __name__ == "__main__":
    main()
