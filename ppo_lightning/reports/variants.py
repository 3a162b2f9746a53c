"""Sorting runs into variants."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ppo_lightning.errors import warn
from ppo_lightning.reports.measure import RETURN
from ppo_lightning.storage.settings import changes

if TYPE_CHECKING:
    from ppo_lightning.reports.runs import Run


class Variants:
    """Runs in the order that they came, each under its variant's name."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        #: For each variant, the name that its first run came with.
        self.given: dict[str, str] = {}

    def add_study(self, runs: "list[Run]", name: str) -> None:
        taken = {(run.variant, run.env_id) for run in self.runs}
        for run in runs:
            given = run.variant
            if (given, run.env_id) in taken:
                run.variant += f" ({name})"
            self.given.setdefault(run.variant, given)
        self.runs += runs

    def add(self, run: "Run", is_named: bool, folder: Path) -> None:
        given = run.variant
        offered = [name for name, first in self.given.items() if first == given or not is_named]
        alike = [name for name in offered if self._takes(name, run)]
        if alike:
            run.variant = alike[0]
        elif given in self.given:
            run.variant = f"{given} ({len(self.given) + 1})"
        self.given.setdefault(run.variant, given)
        for place, other in enumerate(self.runs):
            if run.variant == other.variant and _is_same_seed(run, other):
                warn(f"{folder} repeats seed {run.seed} of {run.variant}, which counts once.")
                self.runs[place] = max(other, run, key=lambda each: (each.ended, each.env_steps))
                return
        self.runs.append(run)

    def _takes(self, name: str, run: "Run") -> bool:
        own = [other for other in self.runs if other.variant == name and other.settings]
        if not own or own[0].settings.keys() != run.settings.keys():
            return False
        return not changes(own[0].settings, run.settings) and all(_fits(run, each) for each in own)


def _fits(run: "Run", other: "Run") -> bool:
    """Given equal settings."""
    if run.env_id != other.env_id:
        return bool(run.origin.started_from) == bool(other.origin.started_from)
    recorded = run.origin.is_recorded and other.origin.is_recorded
    # Earlier releases did not record a warm start. Without one, a seed begins alike each time.
    if not recorded and _is_same_seed(run, other) and not _begin_alike(run, other):
        return False
    return run.origin.is_like(other.origin)


def _is_same_seed(run: "Run", other: "Run") -> bool:
    seed = run.origin.seed
    return seed is not None and (seed, run.env_id) == (other.origin.seed, other.env_id)


def _begin_alike(run: "Run", other: "Run") -> bool:
    for key in (RETURN, "policy/entropy"):
        ours, theirs = (each.metrics.get(key, np.empty(0))[:1] for each in (run, other))
        if any(abs(a - b) > 1e-3 * abs(a) for a, b in zip(ours, theirs, strict=False)):
            return False
    return True
