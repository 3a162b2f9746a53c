"""The class defaults learn at any scale, and mixed precision leaves rewards as they are."""

import gymnasium as gym
import pytest
import torch
from helpers import batches, fit, small_data, small_ppo
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close

from ppo_lightning import GAE, PPO, GymRollouts, Transform


class Doubled(Transform):
    def forward(self, batch, gamma):
        return batch.set("reward", 2 * batch["reward"])


@pytest.mark.parametrize("transforms", [[], [Doubled()]])
def test_rewards_of_any_size_train_the_same_policy(transforms):
    def train(scale):
        seed_everything(0, verbose=False)
        model = PPO(transforms=transforms)
        data = GymRollouts(
            lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: scale * r),
            total_steps=2048,
        )
        last = batches(model, data)[-1]
        return last["old_distribution"], last["value_target"] / scale

    plain = train(1)
    for scale in (1e-3, 1e3):
        assert_close(train(scale), plain, rtol=1e-3, atol=1e-3)


class Mixed(Transform):
    def forward(self, batch, gamma):
        return batch.set("reward", batch["reward"] @ (1.001 * torch.eye(batch.shape[1])))


class ByProduct(GAE):
    def forward(self, batch):
        return super().forward(batch).set("value_target", Mixed()(batch.copy(), 1)["reward"])


def test_transforms_and_estimators_work_in_float32_under_mixed_precision():
    seen = []
    keep = LambdaCallback(on_train_batch_end=lambda *given: seen.append(given[3]))
    model = small_ppo(transforms=[Mixed()], estimator=ByProduct())
    fit(model, small_data(rollouts=1), [keep], precision="bf16-mixed")
    assert_close(seen[0]["value_target"], torch.full([2, 16], 1.001**2))


class Tipped(gym.Env):
    """Each one-step episode pays 1,000, and a tip that the observation shows."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tip = self.np_random.uniform(-1, 1, 1).astype("f")
        return self.tip, {}

    def step(self, action):
        return self.tip, 1000 + float(self.tip[0]), True, False, {}


def test_the_critic_learns_small_differences_on_top_of_a_large_reward():
    last = batches(small_ppo(update_epochs=10), small_data(Tipped, rollouts=15))[-1]
    assert_close(last["old_value"], last["reward"], rtol=0, atol=0.5)
