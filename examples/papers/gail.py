"""Generative adversarial imitation (Ho and Ermon, arXiv 1606.03476), for vectors and Box actions.

A discriminator learns to tell the expert's steps from the policy's, and the reward is fooling it.
"""

import hashlib

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.functional import softplus

from ppo_lightning import Learner, Objective, Transform


class Discriminator(Objective):
    """``loss = -log D(expert) - log(1 - D(own))``, where ``D`` is the sigmoid of its output."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.logit = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, batch):
        expert, own = (self.logit(batch[key])[..., 0] for key in ("expert", "own"))
        return {"loss": softplus(-expert) + softplus(own)}


class GAIL(Transform):
    needs_agent = True

    def __init__(self, source: str, learning_rate: float = 3e-3) -> None:
        """``source`` is a file that ``evaluate --record`` wrote."""
        super().__init__()
        self.source, self.learning_rate = source, learning_rate

    def build(self, spaces):
        with np.load(self.source) as file:
            seen, done = (torch.tensor(file[key]).float() for key in ("observations", "actions"))
        self.expert = torch.cat([seen, self.agent.as_sample({"action": done})["action"]], -1)
        objectives = {"discriminator": Discriminator(self.expert.shape[1])}
        self.learner = Learner(objectives, learning_rate=self.learning_rate)

    def source_digests(self):
        return {"the expert's steps": hashlib.sha256(self.expert.numpy()).hexdigest()}

    def forward(self, batch, gamma):
        own = torch.cat([batch["observation"], batch["action"].clamp(-1, 1)], -1)
        expert = self.expert[torch.randint(len(self.expert), batch.shape)].to(own.device)
        pairs = TensorDict({"expert": expert, "own": own}, batch.shape)
        self.learner.fit(pairs.update(batch.select("valid", strict=False)))
        logit = self.learner.objectives["discriminator"].logit(own)[..., 0]
        return batch.set("reward", softplus(logit))  # -log(1 - D)
