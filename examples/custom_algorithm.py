"""An algorithm from OnPolicy's steps: the vanilla policy gradient, one step on each rollout."""

import torch
from lightning.pytorch import Trainer

from ppo_lightning import GAE, ActorCritic, GymRollouts, OnPolicy, UnclippedLoss, ValueLoss
from ppo_lightning.batch import minibatches


class PolicyGradient(OnPolicy):
    def __init__(self, learning_rate: float = 0.01):
        objectives = {"policy_loss": UnclippedLoss(), "value_loss": ValueLoss()}
        super().__init__(ActorCritic(), [], GAE(), objectives, None, normalize_advantages=True)
        self.set_optimization(torch.optim.Adam, learning_rate, 1, 10**9, None, compile=False)

    def training_step(self, rollout, batch_idx):
        self.set_learning_rate()
        batch = self.estimate(self.annotate_rollout(rollout))
        samples = self.samples(batch)
        self.update.run_epoch(samples, minibatches(samples, self.minibatch_size, self.shuffling))
        self.record_update(self.diagnose(batch) | self.update.finish())
        self.move_normalizers(batch)
        self.finish_rollout()


if __name__ == "__main__":
    model = PolicyGradient()
    trainer = Trainer(devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, GymRollouts("CartPole-v1", total_steps=10_000))
