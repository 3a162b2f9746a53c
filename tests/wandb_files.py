"""Reading what an offline W&B run has logged."""

from pathlib import Path

from ppo_lightning.storage import wandb_records


def _files(run):
    return sorted(Path(run, "wandb").glob("offline-*/*.wandb"))


def logged_records(run):
    return [record for path in _files(run) for record in wandb_records.records(path)]


def logged_rows(run):
    return [row for path in _files(run) for row in wandb_records.rows(path)]
