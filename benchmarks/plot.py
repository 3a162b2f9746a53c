"""Draw the docs' plots from the CSV files in benchmarks/results. It needs the plots extra.

python benchmarks/plot.py [NAME ...]
"""

import sys
from collections import defaultdict
from math import ceil
from statistics import median

import matplotlib.pyplot as plt
import numpy as np
from timing import HERE, read_rows

RESULTS, PLOTS = HERE / "results", HERE.parent / "docs" / "plots"
COLORS = [*(f"C{index}" for index in range(10)), "black"]  # C10 would be C0 again
PANELS_IN_A_ROW = 4


def grouped(rows: list[dict], key: str) -> dict[str, list[dict]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def column(rows: list[dict], key: str) -> list[float]:
    return [float(row[key]) for row in rows]


def panels(count: int) -> tuple[plt.Figure, np.ndarray]:
    rows = ceil(count / PANELS_IN_A_ROW)
    columns = ceil(count / rows)
    size = (max(10, 3.2 * columns), 3.2 * rows) if count > 1 else (5, 3)
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    for unused in axes.flat[count:]:
        unused.remove()
    return figure, axes.flat[:count]


def curves(study: str) -> None:
    """A thin line for each seed, and a thick one for their mean."""
    tasks = grouped(read_rows(RESULTS / f"{study}_curves.csv"), "env_id")
    shown = [
        (task, key) for task, rows in tasks.items() for key in ("return", "cost") if key in rows[0]
    ]
    figure, axes = panels(len(shown))
    colors, lines = defaultdict(lambda: COLORS[len(colors) % len(COLORS)]), {}
    for axis, (env_id, key) in zip(axes, shown, strict=True):
        if key == "cost":
            axis.set(ylabel="episode/cost", yscale="symlog")
        for variant, own in grouped(tasks[env_id], "variant").items():
            runs = [
                (column(run, "env_steps"), column(run, key))
                for run in grouped(own, "seed").values()
            ]
            for run in runs:
                axis.plot(*run, color=colors[variant], linewidth=0.6, alpha=0.4)
            steps = np.linspace(max(x[0] for x, _ in runs), max(x[-1] for x, _ in runs))
            mean = np.mean([np.interp(steps, *run) for run in runs], 0)
            (lines[variant],) = axis.plot(steps, mean, color=colors[variant], linewidth=2)
        axis.set(title=env_id, xlabel="steps")
        axis.ticklabel_format(axis="x", scilimits=(0, 4))
    axes[0].set_ylabel("episode/return")
    if len(lines) > 1:
        figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
    figure.savefig(PLOTS / f"{study}.png", dpi=90)


def speed() -> None:
    workloads = grouped(read_rows(RESULTS / "speed.csv"), "workload")
    figure, axes = panels(len(workloads))
    for axis, (workload, rows) in zip(axes, workloads.items(), strict=True):
        for name, own in grouped(rows, "contestant").items():
            rates = np.array(column(own, "steps_per_second")) / 1000
            spread = [[median(rates) - min(rates)], [max(rates) - median(rates)]]
            axis.barh(name, median(rates), xerr=spread, color="C0" if "ours" in name else "0.7")
        axis.set(title=workload, xlabel="thousand steps/s")
        axis.invert_yaxis()
    figure.savefig(PLOTS / "speed.png", dpi=90)


if __name__ == "__main__":
    studies = [path.name.removesuffix("_curves.csv") for path in RESULTS.glob("*_curves.csv")]
    for name in sys.argv[1:] or [*studies, "speed"]:
        if name == "speed":
            speed()
        else:
            curves(name)
