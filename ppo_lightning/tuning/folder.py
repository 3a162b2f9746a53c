"""A search's folder, in which one command works at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ppo_lightning.errors import SettingError
from ppo_lightning.storage import names
from ppo_lightning.storage.files import require_writable
from ppo_lightning.studies.jobs import job_files, make_folder


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The claim holds as long as its lock does, so a command that is killed leaves none."""
    if _holds_other_files(folder):
        raise SettingError(f"{folder} holds something other than a search; choose another folder")
    require_writable(folder)
    make_folder(folder)
    lock = filelock.FileLock(folder / names.LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise SettingError(
            f"another command is working in {folder}; wait for it to end, stop it, or choose "
            "another --run_dir. --jobs runs several trials at a time"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _holds_other_files(folder: Path) -> bool:
    """Whether a search would write over something."""
    if (folder / names.TUNING).exists():
        return False
    in_the_way = (names.CONFIG, names.STUDY, names.REPORT, names.TRIALS, names.BEST_CONFIG)
    is_taken = any((folder / name).exists() for name in in_the_way)
    return folder.is_file() or is_taken or any(job_files(folder))
