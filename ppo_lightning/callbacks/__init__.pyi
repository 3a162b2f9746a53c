from .evaluation import PeriodicEvaluation
from .folder import run_folder
from .health import HealthChecks
from .metrics_csv import MetricsCSV
from .progress import Progress
from .saving import RunCheckpoints

__all__ = [
    "HealthChecks",
    "MetricsCSV",
    "PeriodicEvaluation",
    "Progress",
    "RunCheckpoints",
    "run_folder",
]
