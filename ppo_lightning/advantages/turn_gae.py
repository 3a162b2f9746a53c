import torch
from tensordict import TensorDict

from ppo_lightning.advantages.base import AdvantageEstimator
from ppo_lightning.advantages.sums import discounted_sum
from ppo_lightning.errors import require_range


class TurnGAE(AdvantageEstimator):
    """GAE for conversations, in which time passes by the turn and not by the token.

    ``advantage[t] = td_residual[t] + gamma[t] * lambda[t] * advantage[t + 1]``

    On a turn's last token these are ``gamma`` and ``gae_lambda``. On the others they are 1 and
    ``token_lambda``, so a long message is discounted no more than a short one. A single response
    is one turn. Without a language model every step is one, and this is ``GAE``.

    Args:
        gamma: The discount from one turn to the next.
        gae_lambda: 0 leans on the critic's value of the next turn; 1 on the rewards seen.
        token_lambda: The same, from one token of a message to the next.
    """

    def __init__(
        self, gamma: float = 1.0, gae_lambda: float = 0.95, token_lambda: float = 1.0
    ) -> None:
        super().__init__(gamma)
        require_range("gae_lambda", gae_lambda, 0, 1)
        require_range("token_lambda", token_lambda, 0, 1)
        self.gae_lambda = gae_lambda
        self.token_lambda = token_lambda

    def forward(self, batch: TensorDict) -> TensorDict:
        turn_end = batch.get("turn_end", torch.ones_like(batch["done"]))
        gamma = torch.where(turn_end, self.gamma, 1.0)
        trace = torch.where(turn_end, self.gae_lambda, self.token_lambda)
        future = torch.where(batch["terminated"], 0, batch["next_value"])
        residual = batch["reward"] + gamma * future - batch["old_value"]
        batch["advantage"] = discounted_sum(residual, gamma * trace, batch["done"])
        batch["value_target"] = batch["advantage"] + batch["old_value"]
        return batch
