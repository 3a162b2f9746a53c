"""One HTML page, with its scripts inside, about one run or many."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from ppo_lightning.reports import figures, summary
from ppo_lightning.reports.measure import RETURN
from ppo_lightning.reports.metric import Metric, usual_metric
from ppo_lightning.reports.runs import Run, latest
from ppo_lightning.storage.files import write_atomically

DIAGNOSTICS = (
    "policy/kl",
    "policy_loss/clip_fraction",
    "policy/entropy",
    "policy_loss/beta",
    "value/explained_variance",
)
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
)


def write_report(runs: Sequence[Run], path: Path, title: str, metric: Metric | None = None) -> None:
    metric = metric or usual_metric(runs)
    palette = figures.colors(runs)
    envs = list(dict.fromkeys(run.env_id for run in runs))
    write_page(
        TEMPLATES.get_template("page.html"),
        path,
        title=title,
        runs=runs,
        palette=palette,
        envs=envs,
        metric=metric,
        finals=summary.cells(runs, metric),
        notes=summary.notes(runs, metric),
        comparison=_comparison(runs, palette, metric) if len(runs) > 1 else None,
        sections={env: list(_sections(runs, env, palette, metric)) for env in envs},
        responses=[_responses(run) for run in runs if run.samples],
        settings=_settings(runs, palette),
    )


def write_page(template: jinja2.Template, path: Path, **values: Any) -> None:
    """Of a template that extends ``frame.html``."""
    page = template.stream(number=summary.number, plotly=get_plotlyjs(), **values)
    # In pieces, since each copy of the page with plotly.js inside takes 9 MB.
    write_atomically(path, lambda partial: page.dump(str(partial), "utf-8", "backslashreplace"))


def _comparison(runs: Sequence[Run], palette: Mapping[str, str], metric: Metric) -> dict[str, Any]:
    from ppo_lightning.reports import scores  # SciPy, which one run's page need not load

    table = scores.normalized(runs, metric)
    headings = "Normalised score", "Interquartile mean", f"Difference from {runs[0].variant}"
    columns = dict(zip(headings, scores.compare(runs, metric), strict=True))
    return {
        "columns": columns,
        "counted": {name: sum(map(len, own.values())) for name, own in table.items()},
        "figures": {name: figures.intervals(own, palette) for name, own in columns.items() if own},
        "scales": scores.scales(runs, metric),
        "scored": {env_id for own in table.values() for env_id in own},
        "zero": scores.what_scores_zero(runs, metric),
    }


def _sections(
    runs: Sequence[Run], env_id: str, palette: Mapping[str, str], metric: Metric
) -> Iterator[tuple[str, list[tuple[str, figures.Figure]]]]:
    own = [run for run in runs if run.env_id == env_id]
    logged = {key for run in own for key in run.metrics} - {metric.key, *DIAGNOSTICS, *figures.AXES}
    limited = sorted({key for run in own for key in run.measure.limits} - {metric.key})
    better = {RETURN: 1, metric.key: metric.sign}
    for heading, plots in {
        "Learning curves": [(metric.key, by) for by in figures.AXES]
        + [(key, "env_steps") for key in limited],
        "Diagnostics": [(key, "env_steps") for key in DIAGNOSTICS],
        "Other metrics": [(key, "env_steps") for key in sorted(logged - set(limited))],
    }.items():
        drawn = [
            (key, made)
            for key, by in plots
            if (made := figures.curves(own, key, by, palette, better.get(key, 0)))
        ]
        if drawn:
            yield heading, drawn


def _responses(run: Run) -> dict[str, Any]:
    finished = latest(run.metrics, "info/finished")
    return {
        "run": run,
        "length": latest(run.metrics, "episode/length"),
        "cut": None if finished is None else 1 - finished,
    }


def _settings(runs: Sequence[Run], palette: Mapping[str, str]) -> dict[str, list[str]]:
    """Those that differ between variants; all of them, if there is one variant."""
    each = [
        next((_made_by(run) for run in runs if run.variant == name and run.settings), None)
        for name in palette
    ]
    rows = {}
    for key in dict.fromkeys(key for settings in each for key in settings or ()):
        cells = [_cell(settings[key]) if key in (settings or ()) else "" for settings in each]  # type: ignore[index]
        known = {cell for cell, settings in zip(cells, each, strict=True) if settings}
        if len(known) > 1 or (len(each) == 1 and cells != ["null"]):
            rows[key] = cells
    return rows


def _made_by(run: Run) -> dict[str, Any]:
    start = {"started from": run.origin.started_from} if run.origin.started_from else {}
    return run.settings | start | dict(run.origin.sources)


def _cell(value: Any) -> str:
    text = (
        value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    )
    return text.replace("ppo_lightning.", "")
