"""What a run's folder holds already, and keeping that from being lost."""

import itertools
import math
import re
import shlex
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ppo_lightning.errors import SettingError, warn
from ppo_lightning.storage import checkpoints, names, secrets
from ppo_lightning.storage.files import write_text
from ppo_lightning.storage.settings import are_the_same
from ppo_lightning.storage.tables import read_table
from ppo_lightning.storage.yaml_text import parse_yaml

RECORDS = (names.CONFIG, names.METRICS, names.SAMPLES, names.REPORT, names.RECORD)
WANDB_ID = f"{names.WANDB}/id"
_COMMENT = re.compile(r"(?<!\S)#.*")


def require_unused(folder: Path) -> None:
    if _holds_run(folder):
        raise SettingError(
            f"{folder} already holds a run. Continue it with --run_dir {shlex.quote(str(folder))} "
            "--resume=auto, or choose another folder"
        )


def require_nothing_to_lose(folder: Path) -> None:
    """Before a run starts over in a folder. One that was killed before its first save may."""
    if _holds_progress(folder):
        raise SettingError(
            f"{folder} holds a run, which starting anew would destroy. To continue it, pass its "
            f"{names.CHECKPOINTS}/{names.LAST} as ckpt_path; if that file was renamed or moved, "
            "put it back. Or choose another folder"
        )


def require_no_files_in_the_way(folder: Path, config: str | None) -> None:
    """A run writes its metrics first, so a file of its names with none beside it is the user's."""
    for path in () if _holds_run(folder) else (folder / name for name in RECORDS):
        if path.exists() and not (path.name == names.CONFIG and _says(path, config)):
            raise SettingError(
                f"{path} is not a run's, and this run would write over it. Rename it, or choose "
                "another folder"
            )


class Position(NamedTuple):
    """Where a run is, once it has loaded a checkpoint."""

    env_steps: int
    total_steps: int
    seed: int | None
    episode_return: float | None


def keep_what_is_further_on(folder: Path, checkpoint: Path, position: Position) -> None:
    """Before a run continues from ``checkpoint``. What would pass for the new run's is removed."""
    if not _holds_progress(folder):
        return
    last, best = names.last_checkpoint(folder), folder / names.CHECKPOINTS / names.BEST
    returns = _returns_by_steps(folder)
    written, best_is_later = max(returns, default=0), _is_beyond(best, position)
    if last.exists() and checkpoint.exists() and last.samefile(checkpoint):
        # A kill leaves some later rows too, and the run makes those again.
        if best_is_later or written >= position.total_steps > position.env_steps:
            warn(f"{folder} has records from after its {names.LAST}; {_keep_copy(folder)}.")
    elif not (checkpoint.resolve().is_relative_to(folder.resolve()) or _agrees(returns, position)):
        warn(f"The checkpoint is another run's than {folder}'s; {_keep_copy(folder)}.")
        shutil.rmtree(folder / names.CHECKPOINTS, ignore_errors=True)
        for name in (*RECORDS, WANDB_ID):
            (folder / name).unlink(missing_ok=True)
    elif written > position.env_steps or _is_beyond(last, position):
        warn(f"The checkpoint is not the latest of {folder}'s; {_keep_copy(folder)}.")
        (folder / WANDB_ID).unlink(missing_ok=True)
        if best_is_later:
            best.unlink()


def write_config(folder: Path, text: str) -> None:
    """A file that means the same stays. One with other comments is the user's work, and is kept."""
    path = folder / names.CONFIG
    if _says(path, text):
        return
    there = path.read_text("utf-8", "replace") if path.exists() else text
    if _COMMENT.findall(there) != _COMMENT.findall(text):
        kept = _new_place(folder) / names.CONFIG
        write_text(kept, secrets.hide(there))
        warn(f"{path} is written anew, and the earlier one is kept as {kept}.")
    write_text(path, text)


def _says(path: Path, text: str | None) -> bool:
    try:
        return text is not None and are_the_same(parse_yaml(path.read_bytes()), parse_yaml(text))
    except (OSError, yaml.YAMLError):
        return False


def _saved(folder: Path) -> list[Path]:
    return sorted((folder / names.CHECKPOINTS).glob("[!.]*"))


def _holds_run(folder: Path) -> bool:
    return (folder / names.METRICS).exists() or bool(_saved(folder))


def _holds_progress(folder: Path) -> bool:
    return bool(_saved(folder)) or len(read_table(folder / names.METRICS, "env_steps")[1]) > 1


def _returns_by_steps(folder: Path) -> dict[float, str]:
    header, table = read_table(folder / names.METRICS, "env_steps")
    rows = (dict(zip(header, cells, strict=True)) for cells in table)
    return {float(row["env_steps"] or 0): row.get("episode/return", "") for row in rows}


def _agrees(returns: dict[float, str], position: Position) -> bool:
    """Whether the run passed through the position, as for a checkpoint that was saved elsewhere."""
    written = returns.get(position.env_steps)
    if not written or position.episode_return is None:
        return False
    return math.isclose(float(written), position.episode_return, rel_tol=1e-6)


def _is_beyond(path: Path, position: Position) -> bool:
    """Whether the checkpoint is from later in the run, or may be another run's."""
    if not path.exists():
        return False
    try:
        saved: dict[str, Any] = checkpoints.read_checkpoint(path, lazily=True)[checkpoints.KEY]
    except SettingError:
        return True
    is_another = saved.get("seed", position.seed) != position.seed
    return bool(is_another or saved["env_steps"] > position.env_steps)


def _keep_copy(folder: Path) -> str:
    kept = _new_place(folder)
    try:
        for name in (*RECORDS, names.CHECKPOINTS, WANDB_ID):
            if (folder / name).exists():
                (kept / name).parent.mkdir(parents=True, exist_ok=True)
                copy: Any = shutil.copytree if (folder / name).is_dir() else shutil.copy2
                copy(folder / name, kept / name)
    except OSError as error:
        shutil.rmtree(kept, ignore_errors=True)
        raise SettingError(
            f"cannot keep a copy of the run in {folder} ({error}); continue in another folder"
        ) from error
    return f"the run as it was is kept in {kept}"


def _new_place(folder: Path) -> Path:
    now = time.strftime("%Y%m%d-%H%M%S")
    places = (folder / names.REPLACED / (f"{now}-{n}" if n else now) for n in itertools.count())
    return next(place for place in places if not place.exists())
