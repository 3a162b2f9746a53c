"""What a SLURM job's variables mean for a run, and requeueing the job."""

import os
import signal
import subprocess

from ppo_lightning.errors import PPOError

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1")
#: Each of these asks a run to save and stop. Windows lacks the last.
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def warning_signal() -> int | None:
    """The signal that announces the end of the job's time, if this is a job."""
    return getattr(signal, "SIGUSR1", None) if "SLURM_JOB_ID" in os.environ else None


def tasks() -> int | None:
    return int(os.environ["SLURM_NTASKS"]) if "SLURM_NTASKS" in os.environ else None


def requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise PPOError(
            f"the run is saved, but job {job} could not be requeued: {error}; "
            "submit it again with --resume=auto"
        ) from error
