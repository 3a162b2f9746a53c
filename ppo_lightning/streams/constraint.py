import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.advantages import GAE, AdvantageEstimator
from ppo_lightning.agents.value_heads import NormalizedValue, ValueHead
from ppo_lightning.batch import WINDOW, valid_rows, without_reused
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.objectives import Objective, ValueLoss
from ppo_lightning.runtime import processes
from ppo_lightning.runtime.recorded import own_copy
from ppo_lightning.streams.stream import Stream
from ppo_lightning.transforms import Transform

#: In its unit, the level rises from here, and below it is 0.
SMALLEST, LARGEST = 1e-3, 1e9
#: How many times the size of the other advantages its own may grow to.
DROWNS = 10


class Constraint(Stream):
    """PPO-Lagrangian (Ray et al., 2019): keeps a signal's sum over an episode under a limit.

    ``level *= exp(rate * excess)``, and ``weight = -multiplier = -level * exp(reaction * excess)``

    The excess is ``cost / limit - 1``: at most 3, and halved if negative, so that the cost settles
    below. ``reaction`` damps its swings, as in PID Lagrangian (Stooke et al., arXiv 2007.03964).

    The multiplier starts high, and waits for the first cost, since a policy far past the limit may
    find no way back. If rewards and costs then differ widely in scale, a multiplier of 1 jumps to
    their ratio. It stops rising once the cost's advantages drown the reward's, since more would
    change no update.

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
    #: The size that the multiplier was found to need at first; 0 until then.
    unit: Tensor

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
        self.register_buffer("unit", torch.tensor(0.0))
        self.register_load_state_dict_pre_hook(_keep_a_unit_of_one)
        self._ended, self._own, self._others = 0, 0.0, 0.0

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
        self._own, self._others = float(own), float(others)
        self._ended = int(without_reused(batch)["episode_length"].count_nonzero())
        return weighted

    def adapt(self, metrics: Mapping[str, float]) -> None:
        shares = processes.gather((self._ended, self._own, self._others))
        ended, own, others = zip(*shares, strict=True)
        drowning = all(cost > DROWNS * rest for _, cost, rest in shares)
        cost = metrics.get(f"episode/{self.name}", 0)
        if cost != 0:
            self.has_seen_cost.fill_(1)
        excess = min(max((cost - self.limit) / max(abs(self.limit), 1e-30), -1), 3)
        if excess < 0:
            excess = excess / 2 if self.has_seen_cost else 0
        if not self.unit and any(own) and any(others):
            self._find_unit(math.hypot(*others) / math.hypot(*own), excess)
        smallest = SMALLEST * (float(self.unit) or 1)
        # A mean that few episodes have renewed is mostly old news, to which it has reacted.
        step = self.rate * math.sqrt(min(1, sum(ended) / WINDOW)) * excess
        if not (step > 0 and drowning):
            level = min(max(float(self.level), smallest) * math.exp(step), LARGEST)
            self.level.fill_(level if level > smallest else 0)
        self.weight.fill_(-float(self.level) * math.exp(self.reaction * excess))

    def _find_unit(self, ratio: float, excess: float) -> None:
        """By factors it would come too late. Rare first costs are small, and no reason to rise."""
        is_far_off = ratio < 1 / DROWNS or (ratio > DROWNS**2 and excess > 0)
        self.unit.fill_(ratio if is_far_off and self.level == 1 else 1)
        self.level *= float(self.unit)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"multiplier": self.multiplier}


def _keep_a_unit_of_one(_: Constraint, state: dict[str, Any], prefix: str, *__: Any) -> None:
    """Earlier releases had none."""
    if f"{prefix}level" in state:
        state.setdefault(f"{prefix}unit", torch.tensor(1.0))
