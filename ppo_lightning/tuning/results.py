"""What a search leaves: ``best.yaml``, ``trials.csv``, the page, and its last lines."""

from collections.abc import Iterator
from typing import Any

from ppo_lightning.storage import names
from ppo_lightning.storage.files import write_text
from ppo_lightning.storage.tables import as_text, write_table
from ppo_lightning.storage.yaml_text import dump_yaml
from ppo_lightning.studies.setups import Setup
from ppo_lightning.tuning.page import write_tuning_report
from ppo_lightning.tuning.ranges import as_typed, is_number
from ppo_lightning.tuning.record import Tuning
from ppo_lightning.tuning.trials import START, Trial
from ppo_lightning.tuning.verdict import Verdict, with_interval

#: What the search set for its own runs.
OF_THE_SEARCH = ("variant", "seed_everything", "report")


def write_results(tuning: Tuning, verdict: Verdict, winner: Setup) -> None:
    settings = {key: value for key, value in winner.settings.items() if key not in OF_THE_SEARCH}
    settings = dict.fromkeys(["data", "model"]) | settings  # ahead of the Trainer's many
    comment = " ".join(verdict.words.split())
    write_text(tuning.folder / names.BEST_CONFIG, f"# {comment}\n{dump_yaml(settings)}")
    rows = [_row(tuning, trial, False) for trial in tuning.trials]
    rows += [_row(tuning, rerun, True) for rerun in tuning.reruns]
    write_table(tuning.folder / names.TRIALS, list(rows[0]), rows)
    write_tuning_report(tuning, verdict, tuning.folder / names.REPORT)


def _row(tuning: Tuning, trial: Trial, is_rerun: bool) -> dict[str, Any]:
    goal = tuning.goal
    row: dict[str, Any] = {"trial": trial.name, "rerun": is_rerun, "seed": trial.seed}
    row |= {"status": trial.status}
    row |= {as_text(key): trial.final.get(key) for key in (goal.key, *goal.limits)}
    for name, value in tuning.values(trial).items():
        row[name] = value if is_number(value) else as_text(as_typed(value))
    return row | {"seconds": round(trial.seconds, 1), "folder": trial.folder}


def summary(tuning: Tuning, verdict: Verdict) -> Iterator[str]:
    if verdict.finalists:
        yield f"Mean {tuning.goal.metric.name} on fresh seeds, with 95% intervals:"
    for each in verdict.finalists:
        seeds = f"{len(each.runs)} seeds" if len(each.runs) > 1 else "1 seed"
        notes = "; ".join(filter(None, [seeds, each.flaws]))
        yield f"  {each.trial.name:<10} {with_interval(each.mean)}; {notes}"
    yield verdict.words
    before = tuning.values(tuning.trials[START])
    for name, value in tuning.values(verdict.winner).items():
        if value != before[name]:
            yield f"  {name}: {as_typed(before[name])} -> {as_typed(value)}"
