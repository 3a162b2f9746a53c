"""A head that reads the features: generalised state-dependent exploration (arXiv 2005.05719).

The noise is ``features @ matrix``, and each environment keeps its random matrix for some steps, so
that actions change smoothly. Any one action is Gaussian, with a deviation that the state sets.
"""

from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from ppo_lightning import PPO, ActorCritic, Context, Entry, Gaussian, GymRollouts, Head
from ppo_lightning.testing import check_agent


class StateDependentNoise(Gaussian):
    """Its distribution is the mean, the log deviation, and the features that the noise reads."""

    steps_per_draw = 8

    def build_for(self, features: int, item_features: Mapping[str, int]) -> None:
        self.log_std = nn.Parameter(torch.full((features, self.size), self.initial_log_std))
        self.distribution_size = 2 * self.size + features
        self.after_rollout()

    def conditional(self, outputs: Tensor, mask: Tensor | None, context: Context) -> Tensor:
        features = context.features.detach().float()
        variance = (features[..., None] * self.log_std.exp()).square().sum(-2)
        return torch.cat([outputs, (variance + 1e-6).log() / 2, features], -1)

    def sample(self, distribution: Tensor, generator: torch.Generator | None) -> Tensor:
        mean, features = distribution[:, : self.size], distribution[:, 2 * self.size :]
        if generator is None:
            return mean
        if self.steps % self.steps_per_draw == 0 or len(self.matrix) != len(mean):
            shape = len(mean), *self.log_std.shape
            self.matrix = torch.randn(shape, generator=generator, device=mean.device)
        self.steps += 1
        return mean + (features[..., None] * self.matrix * self.log_std.exp()).sum(1)

    def after_rollout(self) -> None:
        self.steps, self.matrix = 0, torch.zeros(0)

    def log_prob(self, distribution: Tensor, action: Tensor) -> Tensor:
        return super().log_prob(distribution[..., : 2 * self.size], action)

    def entropy(self, distribution: Tensor) -> Tensor:
        return super().entropy(distribution[..., : 2 * self.size])

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return super().kl(old[..., : 2 * self.size], new[..., : 2 * self.size])


class SmoothAgent(ActorCritic):
    def make_head(self, entry: Entry) -> Head:
        return StateDependentNoise(entry, initial_log_std=-2)


if __name__ == "__main__":
    data = GymRollouts("Pendulum-v1", num_envs=32, rollout_steps=32, total_steps=7_000)
    check_agent(SmoothAgent(), data)
    model = PPO(agent=SmoothAgent(), update_epochs=2)
    Trainer(devices=1).fit(model, data)
    print(f"return {model.metrics['episode/return']:.1f}")
