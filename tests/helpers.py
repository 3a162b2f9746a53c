"""Ways to run the product, shared by the tests."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from forked import FRESH_CHILDREN, Logged
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback

from ppo_lightning import PPO, ActorCritic, GymRollouts
from ppo_lightning.cli import main

ROOT = Path(__file__).parents[1]
SMALL = ["--data.num_envs=2", "--data.rollout_steps=16", "--model.update_epochs=2"]
SMALL += ["--model.minibatch_size=16", "--seed_everything=1", "--report=false"]


class History(Callback):
    def __init__(self):
        self.rows = []

    def on_train_epoch_end(self, trainer, pl_module):
        self.rows.append(dict(pl_module.metrics))


def fit(model, data, callbacks=(), ckpt_path=None, **settings):
    """Train with a bare Trainer, and return each rollout's metrics."""
    history = History()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "devices": 1, "enable_checkpointing": False, **quiet}
    trainer = Trainer(callbacks=[history, *callbacks], **defaults | settings)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return history.rows


def batches(model, data):
    """Train, and return each batch as callbacks get it."""
    seen = []
    fit(model, data, [LambdaCallback(on_train_batch_end=lambda *given: seen.append(given[3]))])
    return seen


def small_data(env="CartPole-v1", rollouts=2, **settings):
    settings = {"num_envs": 2, "rollout_steps": 16} | settings
    return GymRollouts(
        env, total_steps=rollouts * settings["num_envs"] * settings["rollout_steps"], **settings
    )


def small_ppo(**settings):
    seed_everything(0, verbose=False)
    return PPO(**{"update_epochs": 2, "minibatch_size": 16} | settings)


def collect(data, agent=None, rollouts=1, seed=0):
    """Consecutive rollouts of an untrained agent, joined along time."""
    agent = agent or ActorCritic()
    agent.build(data.spaces, critic=True)
    try:
        batches = iter(data.start(agent.eval(), seed))
        return torch.cat([next(batches) for _ in range(rollouts)], 1)
    finally:
        data.stop()


def cli(*args):
    """Run the command in this process, and return its exit status."""
    os.environ.pop("PL_GLOBAL_SEED", None)
    try:
        main([str(arg) for arg in args])
    except SystemExit as exit:
        return exit.code
    return 0


def python(*args, fresh=False, fresh_children=False, **variables):
    """Start Python, forked with the library imported, as are the library's processes under it.

    With ``fresh`` or ``fresh_children``, it or they are new interpreters, as a user's are.
    """
    paths = os.pathsep.join(str(ROOT / name) for name in ("", "tests", "examples"))
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PL_")}
    variables = inherited | {"PYTHONPATH": paths} | variables
    if fresh_children:
        variables[FRESH_CHILDREN] = "1"
    if not fresh:
        return Logged(list(map(str, args)), variables)
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def start(*args, launcher=(), **settings):
    """Run the command in a process of its own."""
    return python(*launcher, "-m", "ppo_lightning", *args, **settings)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert status is None or process.returncode == status, output
    return output


def wait_for_rows(process, run, count):
    while not (Path(run, "metrics.csv").exists() and len(rows(run)) >= count):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


def rows(run):
    with Path(run, "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def checkpoint(run, name="last"):
    return torch.load(Path(run, "checkpoints", f"{name}.ckpt"), weights_only=True)


def assert_same_run(first, second):
    """Weights, optimiser state and metrics (times aside) are equal bit for bit."""
    a, b = checkpoint(first), checkpoint(second)
    torch.testing.assert_close(a["state_dict"], b["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(
        a["optimizer_states"][0]["state"], b["optimizer_states"][0]["state"], rtol=0, atol=0
    )
    assert a["global_step"] == b["global_step"]
    timeless = [
        [{k: v for k, v in row.items() if "time/" not in k} for row in rows(run)]
        for run in (first, second)
    ]
    assert timeless[0] == timeless[1]
