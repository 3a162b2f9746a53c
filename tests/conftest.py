import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own folder and environment, one thread, a seed, and W&B switched off."""
    saved = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ.update(WANDB_MODE="disabled", OMP_NUM_THREADS="1", SDL_VIDEODRIVER="dummy")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(saved)


@pytest.fixture
def traced_only(monkeypatch):
    """Dynamo still traces and checks the update; only the slow C++ is left out."""
    monkeypatch.setattr(
        "ppo_lightning.runtime.graph.Graph.compile", lambda _, graph, __: graph.forward
    )
