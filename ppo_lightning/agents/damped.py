"""An actor and a critic whose settings carry over from a small body to a large one."""

import math
from typing import Any

from ppo_lightning.agents.actor_critic import ActorCritic
from ppo_lightning.agents.continuous_heads import Gaussian
from ppo_lightning.agents.encoders import Damped, Encoder, Flatten
from ppo_lightning.agents.heads import Head
from ppo_lightning.errors import require_range
from ppo_lightning.spaces import Entry


class DampedActorCritic(ActorCritic):
    """``ActorCritic``, with smaller inputs and less noise where the spaces are large.

    Up to the two sizes it equals ``ActorCritic``. Their defaults are those of MuJoCo's planar
    walkers.

    Args:
        observations: A vector with more numbers than this is multiplied by this over its size.
        actions: A Gaussian's first deviation is likewise, for an action with more numbers.
        least_noise: The least that the deviation is multiplied by, so that a large body explores.
    """

    def __init__(
        self, *, observations: int = 17, actions: int = 6, least_noise: float = 0.75, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_range("observations", observations, 1)
        require_range("actions", actions, 1)
        require_range("least_noise", least_noise, 0, 1)
        self.observations, self.actions, self.least_noise = observations, actions, least_noise

    def make_encoder(self, entry: Entry) -> Encoder:
        encoder = super().make_encoder(entry)
        return Damped(self.observations) if type(encoder) is Flatten else encoder

    def make_head(self, entry: Entry) -> Head:
        head = super().make_head(entry)
        if isinstance(head, Gaussian):
            share = max(self.least_noise, min(1, self.actions / entry.size))
            head.initial_log_std += math.log(share)
            head.reset_deviation()
        return head
