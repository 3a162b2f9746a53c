"""Running a study's jobs side by side, each as a ``fit`` command in a process of its own."""

import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from ppo_lightning.errors import DivergedError
from ppo_lightning.reports.runs import read_job
from ppo_lightning.reports.summary import number
from ppo_lightning.runtime import slurm
from ppo_lightning.runtime.capacity import usable_cores
from ppo_lightning.storage import names
from ppo_lightning.storage.files import write_text
from ppo_lightning.storage.secrets import hide
from ppo_lightning.studies.jobs import Job
from ppo_lightning.studies.launcher import Launcher

LOG = names.JOB_LOG
STOPPED = {status for kind in slurm.STOP_SIGNALS for status in (128 + kind, -kind)}


def run_jobs(jobs: Sequence[Job], at_once: int, group: str, variables: Mapping[str, str]) -> int:
    """Returns the signal that stopped the study, or 0. Each stopped run has saved itself."""
    shared = {"WANDB_RUN_GROUP": group} | dict(variables)
    shared.pop("WANDB_RUN_ID", None)
    if at_once > 1:
        shared.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // at_once)))
    launchers = [Launcher(shared) for _ in jobs[:at_once]]
    try:
        return _run_on(launchers, jobs)
    finally:
        for launcher in launchers:
            launcher.close()


def _run_on(launchers: Sequence[Launcher], jobs: Sequence[Job]) -> int:
    idle, waiting, ended = list(launchers), list(jobs)[::-1], 0
    running: dict[Future[int], tuple[Job, Launcher]] = {}
    with (
        ThreadPoolExecutor(len(launchers) or 1) as threads,
        _stop_requests(launchers) as signals,
        tqdm(total=len(jobs), unit="run", disable=None) as bar,
    ):
        while running or (waiting and not signals):
            while waiting and idle and not signals:
                job, launcher = waiting.pop(), idle.pop()
                own = {"WANDB_NAME": str(job)} | job.setup.secret_variables
                launcher.start(job.begin(), own, job.folder / LOG)
                running[threads.submit(launcher.wait)] = job, launcher
                bar.write(f"Started {job}.", file=sys.stderr)
            for launcher in launchers if signals else ():
                launcher.stop()
            # With a time limit, since a signal does not end a wait.
            for future in wait(running, 0.2, FIRST_COMPLETED).done:
                (job, launcher), ended = running.pop(future), ended + 1
                idle.append(launcher)
                outcome = _conclude(job, future.result(), asked_to_stop=bool(signals))
                bar.write(f"[{ended}/{len(jobs)}] {job}: {outcome}", file=sys.stderr)
                bar.update()
    return signals[0] if signals else 0


def _conclude(job: Job, code: int, asked_to_stop: bool) -> str:
    lines = _log_without_secrets(job.folder / LOG).strip().splitlines()
    # On Windows, a run that is stopped as it starts up has codes that read as failed or diverged.
    if code == 0 or code in STOPPED or asked_to_stop:
        job.record("interrupted" if code else "finished")
        return job.status + _score(job)
    error = f"killed by signal {-code}" if code < 0 or not lines else lines[-1][:400]
    job.record("diverged" if code == DivergedError.exit_status else "failed", error)
    return f"{job.status} ({error}); see {job.folder / LOG}"


def _score(job: Job) -> str:
    run = read_job(job.folder)
    if run is None or run.final_score is None:
        return ""
    beyond = ", beyond a limit" if run.excess else ""
    return f", {run.measure.key} {number(run.final_score)}{beyond}"


def _log_without_secrets(log: Path) -> str:
    """The user's own code may have printed one, or quoted it in an error."""
    text = log.read_text("utf-8", "replace") if log.exists() else ""
    if (shareable := hide(text)) != text:
        write_text(log, shareable)
    return shareable


@contextmanager
def _stop_requests(launchers: Sequence[Launcher]) -> Iterator[list[int]]:
    signals: list[int] = []
    wanted = [signal.SIGINT, signal.SIGTERM, *filter(None, [slurm.warning_signal()])]
    before = {kind: signal.signal(kind, lambda kind, _: signals.append(kind)) for kind in wanted}
    try:
        yield signals
    finally:
        for launcher in launchers:  # after an error here, no job is left running unwatched
            launcher.stop()
        for kind, handler in before.items():
            signal.signal(kind, handler)
