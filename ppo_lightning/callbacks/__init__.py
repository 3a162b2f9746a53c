"""Callbacks that together make a run folder."""

from ppo_lightning.callbacks.evaluation import PeriodicEvaluation
from ppo_lightning.callbacks.folder import run_folder
from ppo_lightning.callbacks.health import HealthChecks
from ppo_lightning.callbacks.metrics_csv import MetricsCSV
from ppo_lightning.callbacks.progress import Progress
from ppo_lightning.callbacks.saving import RunCheckpoints

__all__ = [
    "HealthChecks",
    "MetricsCSV",
    "PeriodicEvaluation",
    "Progress",
    "RunCheckpoints",
    "run_folder",
]
