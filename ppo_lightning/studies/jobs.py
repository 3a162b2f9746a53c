"""One run of a study: its folder, and the record there of what it was and how it ended."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_lightning.errors import SettingError
from ppo_lightning.reports.runs import FORMAT_VERSION, JOB_FILE, read_record
from ppo_lightning.storage import checkpoints, digests, names, trust
from ppo_lightning.storage.files import write_text
from ppo_lightning.storage.migrations import SUPERSEDED, migrate_checkpoint
from ppo_lightning.storage.secrets import hide
from ppo_lightning.storage.yaml_text import dump_yaml
from ppo_lightning.studies.setups import Setup

#: A diverged run would diverge again. A failed one may have met a full disk, and is tried anew.
SETTLED = ("finished", "diverged")


@dataclass(frozen=True)
class Job:
    setup: Setup
    seed: int
    study_dir: Path

    def __str__(self) -> str:
        return f"{self.setup.variant}, {self.setup.env_id}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        return variant_folder(self.study_dir, self.setup.variant).joinpath(
            _folder_name(self.setup.env_id), f"seed-{self.seed}"
        )

    @property
    def status(self) -> str:
        return str(self._saved().get("status", "pending"))

    def change(self) -> str | None:
        """How the run in the folder differs from the one that the study now describes."""
        saved = self._saved()
        if not saved:
            return None
        return self.setup.change_from(saved | {"sources": self._sources_read(saved)})

    def _sources_read(self, saved: dict[str, Any]) -> dict[str, str]:
        """The run knows best: a file may have been replaced while it waited for its turn."""
        if record := read_record(self.folder / names.RECORD):
            return dict(record["origin"]["sources"])
        if "sources" in saved or not self.setup.sources:
            return dict(saved.get("sources", {}))
        try:  # an earlier release noted some of them in the checkpoint
            checkpoint = checkpoints.read_checkpoint(
                names.last_checkpoint(self.folder), lazily=True
            )
        except SettingError:
            return {}
        migrate_checkpoint(checkpoint, checkpoint[checkpoints.KEY])
        return dict(checkpoint[checkpoints.KEY]["sources"])

    def complete_record(self) -> None:
        """An earlier release's gains today's digests, so that a later change is noticed."""
        saved = self._saved()
        if saved and "sources" not in saved:
            self.record(saved["status"], saved["error"])

    def set_aside(self) -> Path:
        kept = self.study_dir / "outdated" / time.strftime("%Y%m%d-%H%M%S")
        kept /= self.folder.relative_to(self.study_dir / "runs")
        kept.parent.mkdir(parents=True, exist_ok=True)
        return self.folder.rename(kept)

    def begin(self) -> list[str]:
        """The arguments of the ``fit`` command that starts or continues it."""
        if not self._saved() and (self.folder / names.CONFIG).exists():
            raise SettingError(f"{self.folder} holds a run that no study made; move it away")
        self.record("interrupted")  # which stays true if the study is killed
        config = self.folder / names.JOB_SETTINGS
        settings = self.setup.settings | {"seed_everything": self.seed}
        write_text(config, dump_yaml(settings))
        trusted = ["--trust"] if trust.is_trusted() else []
        return ["fit", f"--config={config}", f"--run_dir={self.folder}", "--resume=auto", *trusted]

    def record(self, status: str, error: str = "") -> None:
        outcome = {"format_version": FORMAT_VERSION, "status": status, "error": hide(error)}
        write_text(self.folder / JOB_FILE, json.dumps(outcome | self.setup.record))

    def _saved(self) -> dict[str, Any]:
        return read_record(self.folder / JOB_FILE)


def make_folder(study_dir: Path) -> None:
    try:
        study_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(
            f"cannot make the folder {study_dir} ({error.strerror}); choose another --run_dir"
        ) from error


def job_files(study_dir: Path) -> Iterator[Path]:
    return study_dir.glob(f"runs/*/*/*/{JOB_FILE}")


def has_earlier_defaults(study_dir: Path) -> bool:
    """A study keeps the defaults that it began with, so that all of its runs can be compared."""
    records = map(read_record, job_files(study_dir))
    return any(record.get("earlier_defaults", True) for record in records)


def earlier_configs(study_dir: Path) -> dict[str, dict[str, Any]]:
    """The shipped configs that its runs began with, by name, where today's differ."""
    given = (flag for path in job_files(study_dir) for flag in read_record(path).get("given", ()))
    flags = {digests.of_records([flag]): flag for flag in given}
    return {
        name: json.loads(flags[digest].removeprefix("--config="))
        for digest, name in SUPERSEDED.items()
        if digest in flags
    }


def variant_folder(study_dir: Path, variant: str) -> Path:
    return study_dir / "runs" / _folder_name(variant)


def _folder_name(name: str) -> str:
    """Readable, safe as a path, and distinct also where the file system ignores case."""
    plain = re.sub(r"[^a-z0-9_=.-]+", "_", name.lower()).strip("._-")[:60]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
