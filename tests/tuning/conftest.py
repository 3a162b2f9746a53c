import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from ppo_lightning.cli.setups import check_setup
from ppo_lightning.storage.settings import flatten
from ppo_lightning.storage.tables import write_table
from ppo_lightning.studies.launcher import Launcher

CHECKED = {}


def check_once(name, layers, flags, folder):
    """A check takes a fifth of a second, and most tests have the same start and ranges."""
    if (key := repr([layers, flags])) not in CHECKED:
        CHECKED[key] = check_setup(name, layers, flags, folder)
    return CHECKED[key]


@pytest.fixture
def scripted(monkeypatch):
    """Nothing trains. ``scripted.play`` gives a run's logged figures from its flat settings.

    Beside them it may give an exit ``status``, or ``stalls``: the run then gets a quarter of the
    way, and waits to be stopped.
    """
    script = SimpleNamespace(play=None, runs=[])

    def start(self, args, variables, log):
        settings = dict(flatten(yaml.safe_load(Path(log.parent, "settings.yaml").read_text())))
        script.runs.append(settings)
        figures = script.play(settings)
        status, stalls = figures.pop("status", 0), figures.pop("stalls", False)
        steps = [settings["data.total_steps"] * part // 4 for part in range(1, 2 if stalls else 5)]
        rows = [{"env_steps": each} | figures for each in steps]
        write_table(log.parent / "metrics.csv", list(rows[0]), rows)
        log.write_text("error: it broke" if status else "")
        stopped = threading.Event()
        self.cancel = self.stop = stopped.set
        self.wait = lambda: (143 if stopped.wait(20) else 1) if stalls else status

    monkeypatch.setattr(Launcher, "start", start)
    monkeypatch.setattr("ppo_lightning.reports.page.get_plotlyjs", str)
    monkeypatch.setattr("ppo_lightning.cli.tune.check_setup", check_once)
    return script
