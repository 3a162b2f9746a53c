import pytest


@pytest.fixture(autouse=True)
def _no_wait_for_a_rare_reward(monkeypatch):
    monkeypatch.setattr("ppo_lightning.checking.experiments.PATIENCE", 1)
