"""One run of a study: its folder, and the record there of what it was and how it ended."""

import hashlib
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_lightning.errors import SettingError
from ppo_lightning.reports.runs import FORMAT_VERSION, JOB_FILE, read_record
from ppo_lightning.storage import names
from ppo_lightning.storage.files import write_text
from ppo_lightning.storage.settings import changes, task_name
from ppo_lightning.storage.yaml_text import dump_yaml

#: A diverged run would diverge again. A failed one may have met a full disk, and is tried anew.
SETTLED = ("finished", "diverged")


@dataclass(frozen=True)
class Setup:
    """A variant in one environment, checked."""

    variant: str
    given: list[str]  #: the settings as the user wrote them
    settings: dict[str, Any]  #: with every default filled in
    code: dict[str, str]

    @property
    def env_id(self) -> str:
        return task_name(self.settings)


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
        saved, now = self._saved(), json.loads(json.dumps(vars(self.setup), default=repr))
        if not saved:
            return None
        if changed := changes(saved["settings"], now["settings"]):
            return f"{next(iter(changed))} has changed"
        if saved["given"] != now["given"] and changes(now["settings"], saved["settings"]):
            return "its settings have changed"
        edited = sorted(dict(saved["code"].items() ^ now["code"].items()))
        return f"the code of {edited[0]} has changed" if edited else None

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
        return ["fit", f"--config={config}", f"--run_dir={self.folder}", "--resume=auto"]

    def record(self, status: str, error: str = "") -> None:
        outcome = {"format_version": FORMAT_VERSION, "status": status, "error": error}
        write_text(self.folder / JOB_FILE, json.dumps(outcome | vars(self.setup), default=repr))

    def _saved(self) -> dict[str, Any]:
        return read_record(self.folder / JOB_FILE)


def variant_folder(study_dir: Path, variant: str) -> Path:
    return study_dir / "runs" / _folder_name(variant)


def _folder_name(name: str) -> str:
    """Readable, safe as a path, and distinct also where the file system ignores case."""
    plain = re.sub(r"[^a-z0-9_=.-]+", "_", name.lower()).strip("._-")[:60]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
