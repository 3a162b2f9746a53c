"""A study's own files: the list of its runs, ``results.csv`` and ``report.html``."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from ppo_lightning.reports.metric import Metric, usual_metric
from ppo_lightning.reports.page import write_report
from ppo_lightning.reports.runs import (
    FORMAT_VERSION,
    JOB_FILE,
    STUDY_FILE,
    Run,
    read_record,
    read_runs,
)
from ppo_lightning.storage import names
from ppo_lightning.storage.files import write_text
from ppo_lightning.storage.tables import as_text, write_table
from ppo_lightning.studies.file import Study
from ppo_lightning.studies.jobs import Job

COLUMNS = ("variant", "env_id", "seed", "final_return", "status", "metric", "within_limits")


def write_results(
    folder: Path, study: Study, jobs: Sequence[Job], random_returns: Mapping[str, float]
) -> list[Run]:
    """Everything is read back from the runs' folders, so each shard writes the whole table."""
    listed = [
        {
            "variant": job.setup.variant,
            "env_id": job.setup.env_id,
            "seed": job.seed,
            "folder": job.folder.relative_to(folder).as_posix(),
            "outdated": job.change() is not None,
        }
        for job in jobs
    ]
    with filelock.FileLock(folder / names.LOCK):
        earlier = read_record(folder / STUDY_FILE)
        record = {
            "format_version": FORMAT_VERSION,
            "runs": _with_others(listed, earlier.get("runs", []), study, folder),
            "random_returns": earlier.get("random_returns", {}) | dict(random_returns),
        }
        write_text(folder / STUDY_FILE, json.dumps(record, indent=1))
        runs = read_runs([folder])
        metric = usual_metric(runs)
        rows = [_row(run, metric) for run in runs]
        write_table(folder / names.RESULTS, COLUMNS, rows)
        write_report(runs, folder / names.REPORT, study.name, metric)
    return runs


def _row(run: Run, metric: Metric) -> dict[str, Any]:
    value = metric.last(run)
    within = not metric.excess(run) if run.measure.limits and value is not None else None
    cells = as_text(run.variant), as_text(run.env_id), run.seed, value, run.status
    return dict(zip(COLUMNS, (*cells, metric.key, within), strict=True))


def _with_others(
    ours: list[dict[str, Any]], earlier: list[dict[str, Any]], study: Study, folder: Path
) -> list[dict[str, Any]]:
    """Another command may have begun other parts of the study since this one made its list."""
    envs, places = {*study.envs, *(run["env_id"] for run in ours)}, {run["folder"] for run in ours}
    others = [
        run
        for run in earlier
        if run["folder"] not in places
        and run["variant"] in study.variants
        and run["env_id"] in envs
        and run["seed"] in study.seeds
        and (folder / run["folder"] / JOB_FILE).exists()
    ]
    order = {variant: place for place, variant in enumerate(study.variants)}
    return sorted(ours + others, key=lambda run: order[run["variant"]])
