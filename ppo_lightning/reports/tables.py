"""A report's results as one table, a row for each variant, in CSV or LaTeX."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_lightning.reports import scores, summary
from ppo_lightning.reports.metric import Metric
from ppo_lightning.reports.runs import Run
from ppo_lightning.storage.files import write_text
from ppo_lightning.storage.tables import as_text, write_table

#: In braces, a character cannot join the line break before it, or its neighbour in a ligature.
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | dict.fromkeys(map(chr, [*range(32), 127]), " ")
)
#: Marks a mean that holds a run beyond its limits.
DAGGER = r"\dag"


def write_csv(runs: Sequence[Run], path: Path, metric: Metric) -> None:
    """Unrounded. A cell is empty where there are too few runs for it."""
    estimates, rows = scores.compare(runs, metric), []
    beyond, limited = summary.beyond_limits(runs, metric), scores.has_limits(runs, metric)
    for variant, cells in summary.cells(runs, metric).items():
        row: dict[str, Any] = {"variant": as_text(variant), "metric": as_text(metric.key)}
        for env_id, cell in cells.items():
            columns = [as_text(f"{env_id} {part}") for part in ("mean", "std", "counted", "runs")]
            row |= zip(columns, cell, strict=True)
            if limited:
                row[as_text(f"{env_id} beyond limits")] = beyond[variant, env_id]
        for name, column in estimates._asdict().items():
            estimate = column.get(variant, [None] * 3)
            row |= zip([name, f"{name} low", f"{name} high"], estimate, strict=True)
        rows.append(row)
    write_table(path, list(rows[0]), rows)


def write_latex(runs: Sequence[Run], path: Path, metric: Metric) -> None:
    """A ``tabular`` to ``\\input``, which needs no package."""
    table, score = summary.cells(runs, metric), scores.compare(runs, metric).score
    envs = list(next(iter(table.values())))
    beyond = summary.beyond_limits(runs, metric)
    rows = [["Variant", *map(_text, envs), "Score"]]
    for variant, cells in table.items():
        means = [_mean(cells[env]) + (DAGGER if beyond[variant, env] else "") for env in envs]
        rows.append([_text(variant), *means, _interval(score.get(variant))])
    if len(table) == 1:  # it would be scored against itself
        rows = [row[:-1] for row in rows]
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [
        f"% Final {_text(metric.name)}: mean and standard deviation over seeds.",
        "% Scores have 95% intervals. (2/3) marks a cell where only 2 of 3 runs count.",
        *(f"% {_text(caveat)}" for caveat in scores.caveats(runs, metric)),
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\hline", header, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
    ]
    write_text(path, "\n".join(lines) + "\n")


def _text(name: str) -> str:
    return re.sub("-(?=-)", "-{}", name.translate(LATEX))


def _mean(cell: summary.Cell) -> str:
    values = [value for value in (cell.mean, cell.deviation) if value is not None]
    numbers = [_number(value, cell.deviation or value / 10) for value in values]
    text = "${}$".format(r" \pm ".join(numbers)) if numbers else "--"
    return text if cell.counted == cell.runs else f"{text} ({cell.counted}/{cell.runs})"


def _number(value: float, noise: float) -> str:
    """Down to the second digit of ``noise``."""
    decimals = max(0, 1 - math.floor(math.log10(abs(noise)))) if noise else 0
    if decimals <= 6 and abs(value) < 1e6:
        return f"{value:z.{decimals}f}"
    digits, _, exponent = f"{value:.3g}".partition("e")
    return rf"{digits} \cdot 10^{{{int(exponent)}}}" if exponent else digits


def _interval(estimate: scores.Estimate | None) -> str:
    if estimate is None:
        return "--"
    value, low, high = estimate
    return f"${value:z.2f}$" if low is None else rf"${value:z.2f}\ [{low:z.2f}, {high:z.2f}]$"
