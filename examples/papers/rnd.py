"""Random network distillation (Burda et al., arXiv 1810.12894), for vectors of about unit size.

The shipped ``RND`` also reads pictures and choices, and standardises its inputs and its reward.
"""

from torch import nn

from ppo_lightning import Transform


class SmallRND(Transform):
    def build(self, spaces):
        def network():
            return nn.Sequential(nn.Linear(size, 64), nn.ReLU(), nn.Linear(64, 64))

        size = spaces.observation[0].size
        self.target, self.predictor = network().requires_grad_(False), network()

    def forward(self, batch, gamma):
        return batch.set(("novelty", "reward"), self.loss(batch)["loss"])

    def loss(self, minibatch):
        seen = minibatch["next_observation"]
        return {"loss": (self.predictor(seen) - self.target(seen)).square().mean(-1)}
