"""Reading run folders and study folders."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.reports.samples import Sample, read_samples
from ppo_lightning.storage import names
from ppo_lightning.storage.config_files import read_config
from ppo_lightning.storage.settings import flatten, task_name
from ppo_lightning.storage.tables import read_table

STUDY_FILE, JOB_FILE = names.STUDY, names.JOB
#: Of those two files.
FORMAT_VERSION = 1
RETURN = "episode/return"
#: What tells the runs of one variant apart.
PER_RUN = ("seed_everything", "data.env_id", "variant")
FIELDS: dict[str, dict[str, type]] = {
    STUDY_FILE: {"runs": list, "random_returns": dict},
    JOB_FILE: {"status": str, "error": str, "settings": dict, "given": list, "code": dict},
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
    settings: dict[str, Any] = field(default_factory=dict)  #: flat, and without PER_RUN
    metrics: Metrics = field(default_factory=dict)
    random_return: float | None = None  #: an untrained policy's, if a study measured it
    samples: list[Sample] = field(default_factory=list)  #: a language model's, first and last

    @property
    def final_return(self) -> float | None:
        return final_return(self.metrics)

    @property
    def ended(self) -> bool:
        """A diverged run counts with its last values; leaving it out would flatter its variant."""
        return self.status in ("finished", "diverged")

    @property
    def counts(self) -> bool:
        return self.ended and self.final_return is not None


def final_return(metrics: Metrics) -> float | None:
    return latest(metrics, RETURN)


def latest(metrics: Metrics, key: str) -> float | None:
    values = metrics.get(key, np.empty(0))
    values = values[np.isfinite(values)]
    return float(values[-1]) if values.size else None


def read_runs(folders: Iterable[Path]) -> list[Run]:
    """Runs with equal settings, seed and environment aside, share the first one's name."""
    runs: list[Run] = []
    variants: dict[str, tuple[str, dict[str, Any]]] = {}
    for folder in dict.fromkeys(folder.resolve() for folder in folders):
        if (folder / STUDY_FILE).is_file():
            found = list(_read_study(folder))
            for run in found:
                if any((r.variant, r.env_id) == (run.variant, run.env_id) for r in runs):
                    run.variant += f" ({folder.name})"
            runs += found
            continue
        run, named = _read_run(folder)
        given = run.variant
        alike = [
            name
            for name, (first_given, settings) in variants.items()
            if settings == run.settings and (first_given == given or not named)
        ]
        if alike:
            run.variant = alike[0]
        elif given in variants:
            run.variant = f"{given} ({len(variants) + 1})"
        variants.setdefault(run.variant, (given, run.settings))
        runs.append(run)
    return runs


def _read_run(folder: Path) -> tuple[Run, bool]:
    if not ((folder / names.METRICS).is_file() and (folder / names.CONFIG).is_file()):
        raise SettingError(f"{folder} is neither a run's folder nor a study's")
    config, metrics = read_config(str(folder / names.CONFIG)), read_metrics(folder)
    settings, job = _comparable(config), read_record(folder / JOB_FILE)
    total = settings.get("data.total_steps", 0)
    if not isinstance(total, int | float):
        raise SettingError(
            f"{folder / names.CONFIG} has total_steps: {total!r}, which is no number"
        )
    done = np.nanmax([0, *metrics.get("env_steps", ())]) >= total
    run = Run(
        str(config.get("variant") or folder.name),
        task_name(config),
        config.get("seed_everything"),
        job.get("status", "finished" if done else "unfinished"),
        job.get("error", ""),
        settings,
        metrics,
        samples=read_samples(folder / names.SAMPLES),
    )
    return run, bool(config.get("variant"))


def _read_study(folder: Path) -> Iterator[Run]:
    study = read_record(folder / STUDY_FILE)
    for listed in study["runs"]:
        run = Run(listed["variant"], listed["env_id"], listed["seed"], "pending")
        run.random_return = study["random_returns"].get(run.env_id)
        if listed["outdated"]:
            run.status = "outdated"
        elif job := read_record(folder / listed["folder"] / JOB_FILE):
            run.status, run.error = job["status"], job["error"]
            run.settings = _comparable(job["settings"])
            run.metrics = read_metrics(folder / listed["folder"])
            run.samples = read_samples(folder / listed["folder"] / names.SAMPLES)
        yield run


def _comparable(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(config) if key not in PER_RUN}


def read_record(path: Path) -> dict[str, Any]:
    """A study's or a job's own file; empty if there is none."""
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
    except (ValueError, LookupError, TypeError) as error:
        raise SettingError(f"{path} is damaged ({first_line(error)})") from error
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
