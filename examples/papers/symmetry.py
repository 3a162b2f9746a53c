"""A mirror symmetry loss (Yu, Turk and Liu, arXiv 1801.08093), for Pendulum.

In the mirrored state, the policy should take the mirrored action.
"""

import torch

from ppo_lightning import Transform


class Symmetry(Transform):
    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("weight", torch.tensor(weight))
        self.register_buffer("signs", torch.tensor([1.0, -1.0, -1.0]))  # cosine, sine, speed

    def forward(self, batch, gamma):
        return batch.set("mirrored", batch["observation"] * self.signs)

    def loss(self, minibatch):
        mirrored = minibatch.copy().set("observation", minibatch["mirrored"])
        mean, _log_std = minibatch["distribution"].chunk(2, -1)
        mirrored_mean, _ = self.agent.score_policy(mirrored)["distribution"].chunk(2, -1)
        error = (mean + mirrored_mean).square().sum(-1)
        return {"loss": self.weight * error, "error": error}
