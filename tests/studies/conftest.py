import os

import pytest
from helpers import cli

from ppo_lightning.studies.launcher import Launcher


@pytest.fixture
def in_this_process(monkeypatch):
    """A study's runs skip the ten seconds of imports that their own process would take."""

    def start(self, args, variables, log):
        log.touch()
        os.environ.update(variables)
        status = cli(*args)
        self.wait = lambda: status

    monkeypatch.setattr(Launcher, "start", start)
