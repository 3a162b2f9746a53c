"""``tuning.json``: all that a search knows, from which it goes on after any stop."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.storage import names
from ppo_lightning.storage.files import write_text
from ppo_lightning.studies.setups import Setup
from ppo_lightning.tuning.goal import Goal
from ppo_lightning.tuning.ranges import Range, read_range
from ppo_lightning.tuning.settings import by_name
from ppo_lightning.tuning.trials import START, Trial, standing

FORMAT_VERSION = 1


@dataclass
class Tuning:
    folder: Path
    start: Setup  #: its code and sources include those that the user's choices name
    request: dict[str, Any]  #: the flags that shaped the space
    space: dict[str, Range]
    goal: Goal
    total_steps: int  #: of each run
    trials: list[Trial] = field(default_factory=list)  #: by number
    reruns: list[Trial] = field(default_factory=list)
    seconds: float = 0.0  #: that all commands together have spent

    def seed(self, offset: int) -> int:
        return (int(self.start.settings["seed_everything"]) + offset) % 2**32

    def values(self, trial: Trial) -> dict[str, Any]:
        """Its value of each searched setting."""
        if trial.number == START or trial.point is None:
            start = by_name(self.start.settings)
            return {name: start.get(name) for name in self.space}
        return {name: each.value(trial.point[name]) for name, each in self.space.items()}

    def save(self) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "seconds": round(self.seconds, 1),
            "total_steps": self.total_steps,
            "goal": asdict(self.goal),
            "request": self.request,
            "space": {name: str(each) for name, each in self.space.items()},
            "trials": [asdict(trial) for trial in self.trials],
            "reruns": [asdict(trial) for trial in self.reruns],
            "start": self.start.record,
        }
        write_text(self.folder / names.TUNING, json.dumps(record, indent=1))


def read_tuning(folder: Path) -> Tuning | None:
    path = folder / names.TUNING
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] <= FORMAT_VERSION:
            return _from_record(folder, record)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SettingError(
            f"{path} is damaged ({first_line(error)}); restore it, or choose another --run_dir"
        ) from error
    raise SettingError(f"{path} was written by a newer ppo_lightning; upgrade it")


def _from_record(folder: Path, record: dict[str, Any]) -> Tuning:
    tuning = Tuning(
        folder,
        Setup(**record["start"]),
        dict(record["request"]),
        {name: read_range(name, text) for name, text in record["space"].items()},
        Goal(**record["goal"]),
        int(record["total_steps"]),
        [Trial(**trial) for trial in record["trials"]],
        [Trial(**trial) for trial in record["reruns"]],
        float(record["seconds"]),
    )
    for trial in (*tuning.trials, *tuning.reruns):  # so that damage shows here, with its remedy
        tuning.values(tuning.trials[trial.number])
        standing(trial, tuning.goal)
    return tuning


def continued(new: Tuning) -> Tuning:
    """The folder's search, if it has one. That keeps its space, should the built-in one change."""
    saved = read_tuning(new.folder)
    if saved is None:
        return new
    change = _change(saved, new)
    if change and any(trial.is_settled for trial in saved.trials):
        raise SettingError(
            f"{new.folder} holds another search: {change}, so its trials cannot be compared with "
            "new ones. Put that back to go on, or choose another --run_dir"
        )
    return new if change else saved


def _change(saved: Tuning, new: Tuning) -> str | None:
    for flag, asked in new.request.items():
        if saved.request.get(flag, asked) != asked:
            return f"{flag} was {json.dumps(saved.request[flag])}"
    if change := new.start.change_from(saved.start.record):
        return change
    return f"it ranks by {saved.goal.metric.name}" if saved.goal != new.goal else None
