"""What one observation of 1,000 items costs in a rollout whose other 1,023 have 10."""

import multiprocessing
import resource
import time

import gymnasium as gym
import numpy as np
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback

from ppo_lightning import PPO, GymRollouts, Pick
from ppo_lightning.updates.padding import ragged_columns

ENVS, STEPS, ROLLOUTS = 8, 128, 4


class Crowd(gym.Env):
    observation_space = gym.spaces.Sequence(gym.spaces.Box(0, 1, (8,)), stack=True)
    action_space = Pick()

    def __init__(self, usual, rare, index):
        self.usual, self.rare, self.count = usual, rare if index == 0 else usual, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        self.count, reward = self.count + 1, float(self.items[action, 0])
        return self._observe(), reward, self.count % 32 == 0, False, {}

    def _observe(self):
        size = self.rare if self.count % STEPS == 50 else self.usual
        self.items = self.np_random.random((size, 8), np.float32)
        return self.items


def measure(usual, rare):
    def note(trainer, module, outputs, batch, index):
        cells = {cell for each in ragged_columns(batch).values() for cell in each.cells.flat}
        stored.append(sum(part.nbytes for cell in cells for part in cell.parts))
        times.append(time.process_time())

    seed_everything(0, verbose=False)
    stored, times, sizes = [], [], {"usual": usual, "rare": rare}
    data = GymRollouts(Crowd, env_kwargs=sizes, num_envs=ENVS, total_steps=ENVS * STEPS * ROLLOUTS)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [LambdaCallback(on_train_batch_end=note)]
    trainer = Trainer(accelerator="cpu", callbacks=callbacks, enable_model_summary=False, **quiet)
    trainer.fit(PPO(update_epochs=2), data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{usual} items, and once {rare}: the rollout's items take {stored[-1] / 2**20:.2f} MB; "
        f"{np.median(np.diff(times)):.2f} CPU seconds an iteration; peak {peak:.0f} MB"
    )


if __name__ == "__main__":
    for case in [(10, 10), (10, 1000), (100, 100)]:
        process = multiprocessing.get_context("fork").Process(target=measure, args=case)
        process.start()
        process.join()
