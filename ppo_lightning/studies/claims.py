"""Commands may share a study's folder, if they agree on its setups and do other runs."""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from ppo_lightning.errors import SettingError
from ppo_lightning.storage import names
from ppo_lightning.storage.files import write_text
from ppo_lightning.studies.jobs import SETTLED, Job
from ppo_lightning.studies.setups import Setup

#: For a run whose study was killed, and which is saving itself.
PATIENCE_SECONDS = 3
REMEDY = "wait for it to end, stop it, or choose another --run_dir"


@contextmanager
def claimed(folder: Path, own: Sequence[Job], listed: Sequence[Job]) -> Iterator[None]:
    """Reserve what is left to do of ``own``. ``listed`` has all the jobs that it will report.

    A claim holds as long as its lock does, so a command that is killed leaves none.
    """
    path = folder / names.CLAIMS / f"{uuid.uuid4().hex}.json"
    setups = {f"'{job.setup.variant}' on {job.setup.env_id}": job.setup for job in listed}
    with filelock.FileLock(folder / names.LOCK):
        todo = [job for job in own if job.change() or job.status not in SETTLED]
        for other in _live_claims(path.parent):
            _require_no_conflict(other, todo, setups, folder)
        for job in todo:
            require_idle(job)
        claim = {
            "runs": [str(job) for job in todo],
            "setups": {place: setup.record for place, setup in setups.items()},
        }
        write_text(path, json.dumps(claim))
        lock = _lock_of(path)
        lock.acquire()
    try:
        yield
    finally:
        with filelock.FileLock(folder / names.LOCK):
            lock.release()
            _remove(path)


def _live_claims(claims: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(claims.glob("*.json")):
        if _is_held(_lock_of(path), 0):
            yield json.loads(path.read_bytes())
        else:
            _remove(path)


def _require_no_conflict(
    other: dict[str, Any], todo: Sequence[Job], setups: dict[str, Setup], folder: Path
) -> None:
    for place, setup in setups.items():
        if place in other["setups"] and (change := setup.change_from(other["setups"][place])):
            raise SettingError(
                f"another study command is running in {folder}, and for {place} {change}; {REMEDY}"
            )
    taken = set(other["runs"])
    for job in todo:
        if str(job) in taken:
            raise SettingError(
                f"another study command in {folder} is doing {job}; {REMEDY}. Commands that work "
                "side by side need shares of their own, such as --shard=0/2 and --shard=1/2"
            )


def require_idle(job: Job) -> None:
    lock = job.folder / names.LOCK
    if lock.exists() and _is_held(filelock.FileLock(lock), PATIENCE_SECONDS):
        raise SettingError(f"another process is training in {job.folder}; {REMEDY}")


def _lock_of(claim: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(claim.with_suffix(".lock"))


def _is_held(lock: filelock.BaseFileLock, seconds: float) -> bool:
    with suppress(filelock.Timeout), lock.acquire(timeout=seconds):
        return False
    return True


def _remove(claim: Path) -> None:
    claim.unlink(missing_ok=True)
    claim.with_suffix(".lock").unlink(missing_ok=True)
