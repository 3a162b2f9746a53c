"""The names of the files in a run's folder, in a study's, and in a search's."""

from pathlib import Path

CONFIG = "config.yaml"
#: What made the run, and the measure that it goes by.
RECORD = "run.json"
METRICS = "metrics.csv"
SAMPLES = "samples.jsonl"
REPORT = "report.html"
WANDB = "wandb"
LOCK = ".lock"
CHECKPOINTS = "checkpoints"
LAST = "last.ckpt"
BEST = "best.ckpt"
REPLACED = "replaced"

STUDY = "study.json"
RESULTS = "results.csv"
#: A folder, in which each study command that is running says what it runs.
CLAIMS = ".running"
#: These three lie in each of a study's runs.
JOB = "job.json"
JOB_SETTINGS = "settings.yaml"
JOB_LOG = "log.txt"

TUNING = "tuning.json"
TRIALS = "trials.csv"
BEST_CONFIG = "best.yaml"


def last_checkpoint(run: Path) -> Path:
    return run / CHECKPOINTS / LAST


def is_checkpoint_of(run: Path, checkpoint: Path) -> bool:
    return checkpoint.parent.resolve() == (run / CHECKPOINTS).resolve()
