"""What the checks cost: one compiled run, with them switched off on every other rollout.

python benchmarks/checks.py

The test of each observation's type and shape cannot be switched off; it is timed apart and added.
"""

import time
import timeit
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from workloads import WORKLOADS

from ppo_lightning import PPO, GymRollouts
from ppo_lightning.callbacks import HealthChecks
from ppo_lightning.rollouts import checks
from ppo_lightning.spaces import reading
from ppo_lightning.updates.guard import Guard

PAIRS = {"cartpole": 500, "paper": 100}
CHECKS = [
    (checks, "check_steps"),
    (Guard, "follow"),
    (HealthChecks, "on_train_epoch_end"),
    (PPO, "_check_parts"),
]


class Alternate(Callback):
    def __init__(self) -> None:
        self.patches, self.seconds, self.began = ExitStack(), [], None

    def on_train_epoch_start(self, trainer: Trainer, module: PPO) -> None:
        if self.began is not None:
            self.seconds.append(time.perf_counter() - self.began)
        self.patches.close()
        if trainer.current_epoch % 2:
            envs = module.data.collector.envs
            unchecked = [(np.asarray, target) for _, target in envs.targets]
            self.patches.enter_context(patch.object(envs, "targets", unchecked))
            self.patches.enter_context(patch.object(reading, "read_reward", float))
            for owner, name in CHECKS:
                self.patches.enter_context(patch.object(owner, name, lambda *_: None))
        self.began = time.perf_counter()

    def on_train_end(self, trainer: Trainer, module: PPO) -> None:
        self.patches.close()


def inline_seconds() -> float:
    setup = "import numpy as np; x = np.zeros(4); kind, dtype, shape = type(x), x.dtype, x.shape"
    test = "type(x) is kind and x.dtype is dtype and x.shape == shape; type(x) is not float"
    return timeit.timeit(test, setup, number=10**6) / 10**6


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, pairs in PAIRS.items():
        load, timer = WORKLOADS[name], Alternate()
        sizes = {"num_envs": load.num_envs, "rollout_steps": load.rollout_steps}
        data = GymRollouts(load.env_id, total_steps=(2 * pairs + 3) * load.steps, **sizes)
        model = PPO(update_epochs=load.epochs, minibatch_size=load.minibatch_size, compile=True)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        Trainer(accelerator="cpu", callbacks=[timer], **quiet).fit(model, data)
        seconds = timer.seconds[2:]
        ratios = [on / off for on, off in zip(seconds[::2], seconds[1::2], strict=True)]
        share = median(ratios) - 1 + load.steps * inline_seconds() / median(seconds)
        print(f"{name}: the checks add {share:.1%} (median of {len(ratios)} pairs)")
