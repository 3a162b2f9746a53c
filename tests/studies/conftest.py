import os
import subprocess

import forked
import pytest
from helpers import cli

from ppo_lightning.studies.launcher import Launcher


@pytest.fixture(autouse=True)
def _forked_launchers(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", forked.Popen)


@pytest.fixture
def in_this_process(monkeypatch):
    """A study's runs happen one after the other, where the test can patch them."""

    def start(self, args, variables, log):
        log.touch()
        os.environ.update(variables)
        status = cli(*args)
        self.wait = lambda: status

    monkeypatch.setattr(Launcher, "start", start)
