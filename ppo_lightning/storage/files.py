"""Writing a file so that a crash cannot leave half of it."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ppo_lightning.errors import PPOError, SettingError


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Whatever happens during ``write``, ``path`` holds either its old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(partial)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise PPOError(
            f"cannot write {path} ({error}); the previous file is untouched. Free some space, or "
            "check the folder's permissions"
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_folder(path: Path, write: Callable[[Path], object]) -> None:
    """A new folder, which appears whole or not at all."""
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise SettingError(f"{path} exists and is not an empty folder; choose another name")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial", dir=path.parent) as scratch:
            partial = Path(scratch, "folder")
            partial.mkdir()
            write(partial)
            partial.replace(path)
    except OSError as error:
        raise PPOError(
            f"cannot write {path} ({error}); free some space, or choose another place"
        ) from error


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda partial: partial.write_text(text, "utf-8", "backslashreplace"))


def require_writable(*folders: Path) -> None:
    """Of those that exist."""
    for folder in filter(Path.is_dir, folders):
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise SettingError(
                f"cannot write in {folder} ({error.strerror}); copy the run elsewhere, or continue "
                "it in a new folder with --ckpt_path and --run_dir"
            ) from error
