import math
from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.advantages import GAE, AdvantageEstimator
from ppo_lightning.agents.value_heads import NormalizedValue, ValueHead
from ppo_lightning.batch import WINDOW, valid_rows
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.objectives import Objective, ValueLoss
from ppo_lightning.runtime import processes
from ppo_lightning.runtime.recorded import own_copy
from ppo_lightning.streams.stream import Stream
from ppo_lightning.transforms import Transform

#: The level rises from here, and below it is 0.
SMALLEST, LARGEST = 1e-3, 1e9
#: How many times the size of the other advantages its own may grow to.
DROWNS = 10


class Constraint(Stream):
    """PPO-Lagrangian (Ray et al., 2019): keeps a signal's sum over an episode under a limit.

    ``level *= exp(rate * excess)``, and ``weight = -multiplier = -level * exp(reaction * excess)``

    The excess is ``cost / limit - 1``: at most 3, and halved if negative, so that the cost settles
    below. ``reaction`` damps its swings, as in PID Lagrangian (Stooke et al., arXiv 2007.03964).

    Moving by factors, the multiplier finds its size whatever the rewards' scale. It starts high,
    and waits for the first cost, since a policy far past the limit may find no way back. It stops
    rising once the cost's advantages drown the reward's, since more would change no update.

    Args:
        limit: The most that ``episode/NAME`` should be.
        multiplier: Its first value.
        rate: The level's step after a rollout that ends 100 episodes or more. Fewer move it less.
        reaction: How strongly the present excess alone moves it.
        estimator: How the cost's advantages are estimated.
        transforms: Changes to the cost that the estimator sees. The limit is on the raw cost.
        value_head: Reads the cost's value from the critic's features.
        value_loss: Fits that value.
    """

    level: Tensor
    has_seen_cost: Tensor

    def __init__(
        self,
        limit: float,
        *,
        multiplier: float = 1.0,
        rate: float = 0.2,
        reaction: float = 2.0,
        estimator: AdvantageEstimator = GAE(),
        transforms: Sequence[Transform] = (),
        value_head: ValueHead = NormalizedValue(),
        value_loss: Objective | None = ValueLoss(),
    ) -> None:
        if not math.isfinite(limit):
            raise SettingError(f"limit={limit} is not a finite number")
        require_range("multiplier", multiplier, 0, LARGEST)
        require_range("rate", rate, 0, 10)
        require_range("reaction", reaction, 0, 10)
        super().__init__(
            -multiplier,
            estimator=own_copy(Constraint, estimator),
            transforms=transforms,
            value_head=value_head,
            value_loss=own_copy(Constraint, value_loss),
        )
        self.limit = limit
        self.rate = rate
        self.reaction = reaction
        self.register_buffer("level", torch.tensor(float(multiplier)))
        self.register_buffer("has_seen_cost", torch.zeros(1))  # WeightAveraging cannot take a bool
        self._ended, self._drowning = 0, False

    @property
    def multiplier(self) -> float:
        return abs(float(self.weight))

    @multiplier.setter
    def multiplier(self, value: float) -> None:
        require_range("multiplier", value, 0, LARGEST)
        self.level.fill_(value)
        self.weight.fill_(-value)

    def weighted_advantage(self, batch: TensorDict) -> Tensor:
        weighted = super().weighted_advantage(batch)
        own, others = (valid_rows(each, batch).norm() for each in (weighted, batch["advantage"]))
        self._drowning = bool(own > DROWNS * others)
        self._ended = int(batch["episode_length"].count_nonzero())
        return weighted

    def adapt(self, metrics: Mapping[str, float]) -> None:
        ended, drowning = zip(*processes.gather((self._ended, self._drowning)), strict=True)
        cost = metrics.get(f"episode/{self.name}", 0)
        if cost != 0:
            self.has_seen_cost.fill_(1)
        excess = min(max((cost - self.limit) / max(abs(self.limit), 1e-30), -1), 3)
        if excess < 0:
            excess = excess / 2 if self.has_seen_cost else 0
        # A mean that few episodes have renewed is mostly old news, to which it has reacted.
        step = self.rate * math.sqrt(min(1, sum(ended) / WINDOW)) * excess
        if not (step > 0 and all(drowning)):
            level = min(max(float(self.level), SMALLEST) * math.exp(step), LARGEST)
            self.level.fill_(level if level > SMALLEST else 0)
        self.weight.fill_(-float(self.level) * math.exp(self.reaction * excess))

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"multiplier": self.multiplier}
