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


def rate(contestant: str, workload: str, cores: list[int] = CORES[:1]) -> int:
    return measure(contestant, workload, cores=cores)["steps_per_second"]


def two_simulators() -> int:
    with ThreadPoolExecutor() as pool:
        return sum(pool.map(lambda core: rate("simulator", "wide", [core]), CORES[:2]))


CASES = {
    "one simulator": lambda: rate("simulator", "wide"),
    "two simulators": two_simulators,
    "one core": lambda: rate("ours", "wide"),
    "two processes": lambda: rate("ours-ddp", "wide", CORES[:2]),
    "two workers": lambda: rate("ours-workers", "wide", CORES[:2]),
    "cartpole": lambda: rate("ours", "cartpole"),
    "10x environments": lambda: rate("ours", "cartpole-10x-envs"),
    "10x rollout": lambda: rate("ours", "cartpole-10x-rollout"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows = [
        {"case": case, "steps_per_second": CASES[case]()}
        for _, case in product(range(arguments.repeats), arguments.cases)
    ]
    if arguments.output:
        write_rows(arguments.output, rows)
    medians = {}
    for case in arguments.cases:
        rates = [row["steps_per_second"] for row in rows if row["case"] == case]
        medians[case] = median(rates)
        print(f"{case}: {medians[case]:,.0f} steps/s ({min(rates):,} to {max(rates):,})")
    if {"one simulator", "two simulators", "one core"} <= medians.keys():
        bare = medians["two simulators"] / medians["one simulator"] - 1
        for case in sorted({"two processes", "two workers"} & medians.keys()):
            gain = medians[case] / medians["one core"] - 1
            print(f"{case} gain {gain:.0%}: {gain / bare:.0%} of the simulators' {bare:.0%}")


if __name__ == "__main__":
    main()
