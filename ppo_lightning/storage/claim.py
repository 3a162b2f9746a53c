"""One process at a time writes a run's folder."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

import filelock

from ppo_lightning.errors import DivergedError, SettingError
from ppo_lightning.storage import names
from ppo_lightning.storage.files import require_writable

#: Long enough for the workers of a run that was just killed to let go of the lock.
PATIENCE_SECONDS = 3


class Claim:
    """Makes the folder and locks it, until each ``take`` has had its ``release``.

    A run that fails before its first checkpoint leaves the folder as it found it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock: filelock.BaseFileLock | None = None
        self._holders = 0
        self._failed = False

    def take(self) -> None:
        if not self._holders:
            self._lock_folder()
        self._holders += 1

    def release(self, error: BaseException | None = None) -> None:
        assert self._lock is not None
        # Diverging is a result, which a sweep or a study must be able to see.
        self._failed |= isinstance(error, Exception) and not isinstance(error, DivergedError)
        self._holders -= 1
        if self._holders:
            return
        if self._failed:
            self._remove_new_files()
        self._lock.release()
        if self._failed and self._made_folder:
            with suppress(OSError):  # it holds a checkpoint, or the user's files
                self.folder.rmdir()
        self._lock, self._failed = None, False

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.release(error)

    def _lock_folder(self) -> None:
        self._made_folder, had_lock = not self.folder.exists(), (self.folder / names.LOCK).exists()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SettingError(
                f"cannot make the run folder {self.folder} ({error.strerror}); choose another"
            ) from error
        require_writable(self.folder, self.folder / names.CHECKPOINTS)
        lock = filelock.FileLock(self.folder / names.LOCK, thread_local=False)
        try:
            lock.acquire(timeout=PATIENCE_SECONDS)
        except filelock.Timeout:
            raise SettingError(
                f"another process is training in {self.folder}; wait for it to end, stop it, or "
                "choose another folder"
            ) from None
        self._lock = lock
        written = (names.CONFIG, names.METRICS, names.SAMPLES, names.WANDB)
        self._new = [self.folder / name for name in written if not (self.folder / name).exists()]
        self._made_lock = not had_lock

    def _remove_new_files(self) -> None:
        with suppress(OSError):
            for path in () if names.last_checkpoint(self.folder).exists() else self._new:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            if self._made_lock:
                (self.folder / names.LOCK).unlink()
