"""Running a study's jobs side by side, each as a ``fit`` command of its own."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from ppo_lightning.errors import DivergedError
from ppo_lightning.reports.runs import final_return, read_metrics
from ppo_lightning.runtime import lifeline, slurm
from ppo_lightning.runtime.capacity import usable_cores
from ppo_lightning.storage import names
from ppo_lightning.studies.jobs import Job

LOG = names.JOB_LOG
STOPPED = {status for number in slurm.STOP_SIGNALS for status in (128 + number, -number)}


def run_jobs(jobs: Sequence[Job], at_once: int, group: str, variables: Mapping[str, str]) -> int:
    """Returns the signal that stopped the study, or 0. Each stopped run has saved itself."""
    shared = {"WANDB_RUN_GROUP": group}
    if at_once > 1:
        shared["OMP_NUM_THREADS"] = str(max(1, usable_cores() // at_once))
    waiting, ended = list(jobs)[::-1], 0
    running: dict[subprocess.Popen[bytes], Job] = {}
    with _stop_requests(running) as signals, tqdm(total=len(jobs), unit="run", disable=None) as bar:
        while running or (waiting and not signals):
            while waiting and not signals and len(running) < at_once:
                job = waiting.pop()
                running[_start(job, shared | dict(variables))] = job
                bar.write(f"Started {job}.", file=sys.stderr)
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job, ended = running.pop(process), ended + 1
                process.communicate()  # which closes the lifeline
                outcome = _conclude(job, process.returncode)
                bar.write(f"[{ended}/{len(jobs)}] {job}: {outcome}", file=sys.stderr)
                bar.update()
    return signals[0] if signals else 0


def _start(job: Job, variables: dict[str, str]) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "ppo_lightning", *job.begin()]
    variables |= {"WANDB_NAME": str(job), lifeline.VARIABLE: "1"}
    variables.pop("WANDB_RUN_ID", None)
    with (job.folder / LOG).open("ab") as log:
        return subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log
        )


def _conclude(job: Job, code: int) -> str:
    if code == 0 or code in STOPPED:
        job.record("interrupted" if code else "finished")
        value = final_return(read_metrics(job.folder))
        return job.status + ("" if value is None else f", return {value:,.2f}")
    lines = (job.folder / LOG).read_text(errors="replace").strip().splitlines()
    error = f"killed by signal {-code}" if code < 0 or not lines else lines[-1][:400]
    job.record("diverged" if code == DivergedError.exit_status else "failed", error)
    return f"{job.status} ({error}); see {job.folder / LOG}"


@contextmanager
def _stop_requests(running: Mapping["subprocess.Popen[bytes]", Job]) -> Iterator[list[int]]:
    signals: list[int] = []

    def stop(number: int, frame: object = None) -> None:
        signals.append(number)
        for process in running:
            process.terminate()

    wanted = [signal.SIGINT, signal.SIGTERM, *filter(None, [slurm.warning_signal()])]
    before = {number: signal.signal(number, stop) for number in wanted}
    try:
        yield signals
    finally:
        stop(0)  # after an error here, no job is left running unwatched
        signals.pop()
        for number, handler in before.items():
            signal.signal(number, handler)
