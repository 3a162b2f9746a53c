"""A study's own files: the list of its runs, ``results.csv`` and ``report.html``."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock

from ppo_lightning.files import write_text
from ppo_lightning.reports.page import write_report
from ppo_lightning.reports.runs import FORMAT_VERSION, STUDY_FILE, Run, read_runs
from ppo_lightning.studies.jobs import Job
from ppo_lightning.tables import as_text, write_table

COLUMNS = ("variant", "env_id", "seed", "final_return", "status")


def write_results(
    folder: Path, name: str, jobs: Sequence[Job], random_returns: Mapping[str, float]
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
    record = {"format_version": FORMAT_VERSION, "runs": listed, "random_returns": random_returns}
    with filelock.FileLock(folder / ".lock"):
        write_text(folder / STUDY_FILE, json.dumps(record, indent=1))
        runs = read_runs([folder])
        cells = [
            (as_text(run.variant), as_text(run.env_id), run.seed, run.final_return, run.status)
            for run in runs
        ]
        rows = [dict(zip(COLUMNS, row, strict=True)) for row in cells]
        write_table(folder / "results.csv", COLUMNS, rows)
        write_report(runs, folder / "report.html", name)
    return runs
