import math
from collections.abc import Mapping, Sequence

from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.advantages import GAE, AdvantageEstimator
from ppo_lightning.agents.value_heads import NormalizedValue, ValueHead
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.objectives import Objective, ValueLoss
from ppo_lightning.runtime import processes
from ppo_lightning.runtime.recorded import own_copy
from ppo_lightning.streams.stream import Stream
from ppo_lightning.transforms import Transform

#: The multiplier rises from here, and below it is 0.
SMALLEST, LARGEST = 1e-3, 1e9
#: How many episodes an ``episode/`` metric is the mean of.
WINDOW = 100


class Constraint(Stream):
    """PPO-Lagrangian (Ray et al., 2019): keeps a signal's sum over an episode under a limit.

    ``weight = -multiplier``, and ``multiplier *= exp(rate * clamp(cost / limit - 1, -1, 3))``

    The multiplier moves by factors, so it finds its size whatever the rewards' scale. It starts
    high, since a policy that has gone far past the limit may find no way back, and for the same
    reason it waits while there is no cost at all.

    Args:
        limit: The most that ``episode/NAME`` should be.
        multiplier: Its first value.
        rate: Its step after a rollout that ends 100 episodes or more. Fewer move it less.
        estimator: How the cost's advantages are estimated.
        transforms: Changes to the cost that the estimator sees. The limit is on the raw cost.
        value_head: Reads the cost's value from the critic's features.
        value_loss: Fits that value.
    """

    def __init__(
        self,
        limit: float,
        *,
        multiplier: float = 1.0,
        rate: float = 0.2,
        estimator: AdvantageEstimator = GAE(),
        transforms: Sequence[Transform] = (),
        value_head: ValueHead = NormalizedValue(),
        value_loss: Objective | None = ValueLoss(),
    ) -> None:
        if not math.isfinite(limit):
            raise SettingError(f"limit={limit} is not a finite number")
        require_range("multiplier", multiplier, 0, LARGEST)
        require_range("rate", rate, 0, 10)
        super().__init__(
            -multiplier,
            estimator=own_copy(Constraint, estimator),
            transforms=transforms,
            value_head=value_head,
            value_loss=own_copy(Constraint, value_loss),
        )
        self.limit = limit
        self.rate = rate
        self._ended = 0

    def annotate(self, batch: TensorDict, features: tuple[Tensor, Tensor] | None) -> None:
        super().annotate(batch, features)
        self._ended = int(batch["episode_length"].count_nonzero())

    def adapt(self, metrics: Mapping[str, float]) -> None:
        ended, cost = sum(processes.gather(self._ended)), metrics.get(f"episode/{self.name}", 0)
        if not ended or cost == 0 <= self.limit:
            return
        excess = min(max((cost - self.limit) / max(abs(self.limit), 1e-30), -1), 3)
        # A mean that few episodes have renewed is mostly old news, to which it has reacted.
        step = self.rate * math.sqrt(min(1, ended / WINDOW)) * excess
        multiplier = min(max(-float(self.weight), SMALLEST) * math.exp(step), LARGEST)
        self.weight.fill_(-multiplier if multiplier > SMALLEST else 0)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"multiplier": abs(float(self.weight))}
