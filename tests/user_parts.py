"""Components and callbacks as a user would write them, importable by the command line."""

import time
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn

from ppo_lightning import ActorCritic, Agent, GymRollouts, Objective
from ppo_lightning.acting import Decision


class LinearAgent(Agent):
    """Written from nothing, for a vector observation and a Discrete action."""

    def build(self, spaces, *, critic):
        size = spaces.observation[0].size
        self.policy, self.critic = nn.Linear(size, spaces.action[0].choices[0]), nn.Linear(size, 1)

    def act(self, observation, mask, state, generator):
        logits = self.policy(observation["observation"]).log_softmax(-1)
        action = (
            logits.argmax(-1)
            if generator is None
            else logits.exp().multinomial(1, generator=generator)[:, 0]
        )
        return Decision({"action": action}, {"action": action, "old_logits": logits}, state)

    def annotate(self, batch):
        batch["old_log_prob"] = batch["old_logits"].gather(-1, batch["action"][..., None])[..., 0]
        batch["old_value"], batch["next_value"] = self.values(batch)
        return batch

    def values(self, batch):
        return self.critic(batch["observation"])[..., 0], self.critic(batch["next_observation"])[
            ..., 0
        ]

    def score(self, batch):
        old, new = batch["old_logits"], self.policy(batch["observation"]).log_softmax(-1)
        batch["log_prob"] = new.gather(-1, batch["action"][..., None])[..., 0]
        batch["entropy"] = -(new.exp() * new).sum(-1)
        batch["kl"] = (old.exp() * (old - new)).sum(-1)
        batch["value"] = self.critic(batch["observation"])[..., 0]
        return batch

    def critic_parameters(self):
        return self.critic.parameters()


class NoisyLayers(ActorCritic):
    def make_body(self, inputs):
        return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh())


class ForgetsMask(ActorCritic):
    def score(self, batch):
        return super().score(batch.exclude("action_mask"))


class Returns(Objective):
    """Returns whatever its function makes of the batch."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, batch):
        return self.function(batch)


class Corridors(GymRollouts):
    def __init__(self, length: int = 2):
        kwargs = {"lengths": [length]}
        super().__init__("toy_envs:Counter-v0", env_kwargs=kwargs, rollout_steps=4, total_steps=64)


class SaveEachRank(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, *_):
        self.actions = batch["action"].clone()

    def on_train_end(self, trainer, pl_module):
        saved = {"weights": pl_module.state_dict(), "actions": self.actions}
        torch.save(saved, Path(trainer.default_root_dir, f"rank{trainer.global_rank}.pt"))


class Slow(Callback):
    """Leaves a test time to send a signal."""

    def on_train_batch_end(self, *_):
        time.sleep(0.1)
