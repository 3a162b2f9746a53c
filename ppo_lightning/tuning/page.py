"""A search's ``report.html``."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import jinja2

from ppo_lightning.reports.figures import Figure, colors, curves, intervals
from ppo_lightning.reports.page import TEMPLATES, write_page
from ppo_lightning.reports.runs import Run, read_job
from ppo_lightning.tuning import figures, importance
from ppo_lightning.tuning.ranges import as_typed
from ppo_lightning.tuning.record import Tuning
from ppo_lightning.tuning.settings import short_names
from ppo_lightning.tuning.trials import standing
from ppo_lightning.tuning.verdict import Verdict

LOADERS = [jinja2.PackageLoader(name, "") for name in (__package__, "ppo_lightning.reports")]


def write_tuning_report(tuning: Tuning, verdict: Verdict, path: Path) -> None:
    goal, trials = tuning.goal, tuning.trials
    shares = importance.importances(tuning.space, trials, goal)
    palette = colors([Run(each.trial.name, "", None, "") for each in verdict.finalists])
    scored = [trial for trial in trials if goal.key in trial.final]
    kinds = {figures.kind_of(trial, tuning) for trial in scored}
    write_page(
        TEMPLATES.overlay(loader=jinja2.ChoiceLoader(LOADERS)).get_template("tuning.html"),
        path,
        title=f"Tuning on {tuning.start.env_id}",
        tuning=tuning,
        verdict=verdict,
        palette=palette,
        as_typed=as_typed,
        counts=Counter(trial.status for trial in trials),
        rerun_plots=list(_rerun_plots(tuning, verdict, palette)),
        importance=figures.importance(shares) if shares else None,
        fewest=importance.FEWEST_TRIALS,
        marks={kind: mark for kind, mark in figures.MARKS.items() if kind in kinds},
        history=figures.history(tuning),
        slices={name: figures.against(tuning, name) for name in shares or tuning.space},
        labels=short_names(tuning.space),
        ranked=sorted(trials, key=lambda trial: standing(trial, goal), reverse=True),
    )


def _rerun_plots(
    tuning: Tuning, verdict: Verdict, palette: Mapping[str, str]
) -> Iterator[tuple[str, Figure]]:
    goal = tuning.goal
    if means := {each.trial.name: each.mean for each in verdict.finalists if each.mean}:
        yield f"Mean {goal.metric.name}", intervals(means, palette)
    folders = [tuning.folder / run.folder for each in verdict.finalists for run in each.runs]
    runs = [run for run in map(read_job, folders) if run and run.variant in palette]
    for key in (goal.key, *goal.limits):
        better = goal.metric.sign if key == goal.key else 0
        if figure := curves(runs, key, "env_steps", palette, better):
            yield key, figure
