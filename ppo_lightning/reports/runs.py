"""Reading run folders and study folders."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.reports import identity
from ppo_lightning.reports.identity import Origin
from ppo_lightning.reports.measure import EVALUATED, RETURN, VERSUS, Measure
from ppo_lightning.reports.samples import Sample, read_samples
from ppo_lightning.reports.variants import Variants
from ppo_lightning.reports.verdict import Verdict
from ppo_lightning.storage import names
from ppo_lightning.storage.config_files import read_config
from ppo_lightning.storage.migrations import migrate_config
from ppo_lightning.storage.secrets import hide
from ppo_lightning.storage.settings import task_name
from ppo_lightning.storage.tables import read_table

STUDY_FILE, JOB_FILE = names.STUDY, names.JOB
#: Of those two files, and of a run's record.
FORMAT_VERSION = 1
FIELDS: dict[str, dict[str, type]] = {
    STUDY_FILE: {"runs": list, "random_returns": dict},
    JOB_FILE: {"status": str, "error": str, "settings": dict, "given": list, "code": dict},
    names.RECORD: {"settings": dict, "resumes": dict, "origin": dict, "measure": dict},
}
#: What to do about each, if it is damaged.
REMEDIES = {
    STUDY_FILE: "delete it and run the study again, which keeps its runs",
    JOB_FILE: "move that run's folder away, and the study runs it anew",
    names.RECORD: "delete it, and the run is known by its config.yaml alone",
}
LISTED_FIELDS = {"variant": str, "env_id": str, "seed": int, "folder": str, "outdated": bool}
Metrics = dict[str, np.ndarray]


@dataclass
class Run:
    variant: str
    env_id: str
    seed: int | None
    status: str
    error: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  #: those that its variant's seeds share
    metrics: Metrics = field(default_factory=dict)
    random_return: float | None = None  #: an untrained policy's, if a study measured it
    samples: list[Sample] = field(default_factory=list)  #: a language model's, first and last
    measure: Measure = field(default_factory=Measure)
    origin: Origin = field(default_factory=Origin)
    verdict: Verdict | None = None  #: whether it learned; earlier releases did not say

    @property
    def final_return(self) -> float | None:
        return latest(self.metrics, RETURN)

    @property
    def env_steps(self) -> float:
        return latest(self.metrics, "env_steps") or 0

    @property
    def final_score(self) -> float | None:
        """The last value of its measure's key."""
        return latest(self.metrics, self.measure.key)

    @property
    def excess(self) -> float:
        """How far beyond its limits it ended."""
        costs = {key: latest(self.metrics, key) for key in self.measure.limits}
        return self.measure.excess({key: cost for key, cost in costs.items() if cost is not None})

    @property
    def ended(self) -> bool:
        """A diverged run counts with its last values; leaving it out would flatter its variant."""
        return self.status in ("finished", "diverged")

    @property
    def counts(self) -> bool:
        return self.ended and self.final_return is not None


def latest(metrics: Metrics, key: str) -> float | None:
    values = metrics.get(key, np.empty(0))
    values = values[np.isfinite(values)]
    return float(values[-1]) if values.size else None


def read_runs(folders: Iterable[Path]) -> list[Run]:
    """Seeds of one variant share the first one's name. A seed that was run twice counts once."""
    variants = Variants()
    for folder in dict.fromkeys(folder.resolve() for folder in folders):
        if (folder / STUDY_FILE).is_file():
            variants.add_study(list(_read_study(folder)), folder.name)
        else:
            variants.add(*_read_run(folder), folder)
    return variants.runs


def read_job(folder: Path) -> Run | None:
    """A study's run, if it has begun."""
    job = read_record(folder / JOB_FILE)
    return _described(folder, migrate_config(job["settings"]), job) if job else None


def _read_study(folder: Path) -> Iterator[Run]:
    study = read_record(folder / STUDY_FILE)
    for listed in study["runs"]:
        run = None if listed["outdated"] else read_job(folder / listed["folder"])
        run = run or Run("", "", None, "outdated" if listed["outdated"] else "pending")
        run.variant, run.env_id, run.seed = listed["variant"], listed["env_id"], listed["seed"]
        run.origin = replace(run.origin, seed=run.seed)
        run.random_return = study["random_returns"].get(run.env_id)
        yield run


def _read_run(folder: Path) -> tuple[Run, bool]:
    if (folder / names.TUNING).is_file():
        raise SettingError(
            f"{folder} holds a search, whose {names.REPORT} is written when tune ends or is "
            f"stopped; to compare some of its runs, name the folders that {names.TRIALS} lists"
        )
    if not ((folder / names.METRICS).is_file() and (folder / names.CONFIG).is_file()):
        raise SettingError(
            f"{folder} is neither a run's folder nor a study's; name one that holds "
            f"{names.CONFIG} and {names.METRICS}, or {STUDY_FILE}"
        )
    config = read_config(str(folder / names.CONFIG))
    return _described(folder, config, read_record(folder / JOB_FILE)), bool(config.get("variant"))


def _described(folder: Path, config: dict[str, Any], job: dict[str, Any]) -> Run:
    record, metrics = read_record(folder / names.RECORD), read_metrics(folder)
    name, seed = str(config.get("variant") or folder.name), config.get("seed_everything")
    if record and "seed_everything" not in config:  # a script's config.yaml is no full account
        config = record["settings"]
    run = Run(name, task_name(config), seed if type(seed) is int else None, "unfinished")
    run.settings, run.metrics = identity.for_variant(config), metrics
    run.samples = read_samples(folder / names.SAMPLES)
    if record:
        _take_record(run, record)
    else:
        _infer_record(run, config)

    total = run.settings.get("data.total_steps", 0)
    if not isinstance(total, int | float):
        raise SettingError(f"{folder / names.CONFIG} has total_steps: {total!r}; write a number")
    if job:
        run.status, run.error = job["status"], hide(job["error"])
    elif record.get("diverged"):
        run.status, run.error = "diverged", str(record["diverged"])
    elif run.env_steps >= total:
        run.status = "finished"
    return run


def _take_record(run: Run, record: dict[str, Any]) -> None:
    run.measure, run.origin = Measure(**record["measure"]), Origin(**record["origin"])
    run.verdict = _verdict_in(record)
    run.settings |= record["resumes"]
    if run.seed is None:
        run.seed = record.get("seed", run.origin.seed)
    else:
        run.origin = replace(run.origin, seed=run.seed)


def _verdict_in(record: dict[str, Any]) -> Verdict | None:
    return Verdict(**record["verdict"]) if record.get("verdict") else None


def _infer_record(run: Run, config: dict[str, Any]) -> None:
    """Earlier releases wrote none, and nor does a run before its first save."""
    run.origin = Origin(run.seed, config.get("init_digest"))
    keys = [key for key in (EVALUATED, VERSUS) if latest(run.metrics, key) is not None]
    limits = {
        f"episode/{found[1]}": limit
        for key, limit in run.settings.items()
        if (found := re.fullmatch(r"model\.streams\.([^.]+)\.limit", key))
        and isinstance(limit, int | float)
    }
    run.measure = Measure(EVALUATED if config.get("eval_every") else [*keys, RETURN][0], limits)
    if "model" not in config:  # a script's, which names no setting of the algorithm
        rates = run.metrics.get("update/learning_rate", np.empty(0))
        run.settings["model.learning_rate"] = float(rates[0]) if rates.size else None


def read_record(path: Path) -> dict[str, Any]:
    """A study's, a job's or a run's own file; empty if there is none."""
    if not path.is_file():
        return {}
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        newer = record["format_version"] > FORMAT_VERSION
        if not newer:
            _require_fields(record, FIELDS.get(path.name, {}))
            for listed in record.get("runs", ()):
                _require_fields(listed, LISTED_FIELDS)
            for value in record.get("random_returns", {}).values():
                float(value)
            if path.name == names.RECORD:
                Measure(**record["measure"]).excess({})
                Origin(**record["origin"])
                _verdict_in(record)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        remedy = REMEDIES[path.name]
        raise SettingError(f"{path} is damaged ({first_line(error)}); {remedy}") from error
    if newer:
        raise SettingError(f"{path} was written by a newer ppo_lightning; upgrade it")
    return record


def _require_fields(record: dict[str, Any], fields: dict[str, type]) -> None:
    for name, kind in fields.items():
        if not isinstance(record[name], kind):
            raise TypeError(f"{name} is not a {kind.__name__}")


def read_metrics(folder: Path) -> Metrics:
    """Each column of ``metrics.csv``, with NaN for an empty cell; empty if there is no file."""
    header, rows = read_table(folder / names.METRICS, "env_steps")
    return {
        name: np.array([float(row[column] or "nan") for row in rows])
        for column, name in enumerate(header)
        if name
    }
