"""Value heads: how a critic's features become a value, and how that is fitted to its target."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.batch import valid_rows
from ppo_lightning.errors import require_range
from ppo_lightning.objectives import ValueLoss
from ppo_lightning.runtime.moments import mixed, pooled_moments, wide
from ppo_lightning.runtime.recorded import Recorded

#: The error in the mean that is left to descent, in deviations of one rollout's targets.
REACH = 10
#: A second limit on it, in the running deviation. A run that began with none keeps ``UNLIMITED``.
RUNNING_REACH, UNLIMITED = 0.25, 1e30


class ValueHead(nn.Module, metaclass=Recorded):
    """A linear value, fitted by its squared error. Subclass it to change either.

    Args:
        outputs: The width of ``layer``.
    """

    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        self.outputs = outputs

    def build(self, features: int) -> None:
        """Make the layers. At zero, they add no noise to the first advantages."""
        self.layer = nn.Linear(features, self.outputs)
        nn.init.zeros_(self.layer.weight)
        nn.init.zeros_(self.layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        """From ``[..., features]`` to one value for each step, in the rewards' units."""
        return self.layer(features).squeeze(-1).float()

    def error(self, features: Tensor, target: Tensor) -> Tensor:
        """What ``ValueLoss`` lowers: one number for each step."""
        return (self(features) - target).square()

    def before_update(self, targets: Tensor) -> None:
        """Called once a rollout, with the ``value_target`` of this process's valid steps."""

    def follow(self, batch: TensorDict, may_jump: bool) -> None:
        """Take in a rollout that has its ``old_value`` and ``value_target``.

        ``may_jump`` says that the loss lets values start the update far from ``old_value``.
        """
        self.before_update(valid_rows(batch["value_target"], batch))


class NormalizedValue(ValueHead):
    """PopArt (van Hasselt et al., arXiv 1602.07714): the layer predicts standardised targets.

    ``value = mean + std * layer(features)``. When the statistics move, the layer is changed to
    match, so that no value moves with them. A large error in the mean is corrected outright.
    Descent would saturate the features to make it up, or take too long where targets hardly vary.

    Args:
        rate: The share of the statistics that each rollout's targets replace.
    """

    mean: Tensor
    std: Tensor
    started: Tensor
    reach: Tensor

    def __init__(self, rate: float = 0.1) -> None:
        super().__init__()
        require_range("rate", rate, 1e-6, 1)
        self.rate = rate
        self.register_load_state_dict_pre_hook(_assume_unlimited_reach)

    def build(self, features: int) -> None:
        super().build(features)
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("std", torch.tensor(1.0))
        self.register_buffer("started", torch.tensor(0.0))  # WeightAveraging cannot take a bool
        self.register_buffer("reach", torch.tensor(RUNNING_REACH))

    def forward(self, features: Tensor) -> Tensor:
        return self.mean + self.std * super().forward(features)

    def error(self, features: Tensor, target: Tensor) -> Tensor:
        return (super().forward(features) - (target - self.mean) / self.std).square()

    def before_update(self, targets: Tensor) -> None:
        samples, seen_mean, seen_variance = pooled_moments(targets)
        if not samples:
            return
        old_mean, old_std, started = map(wide, (self.mean, self.std, self.started))
        share = torch.where(started > 0, self.rate, torch.ones_like(started))
        mean, variance = mixed((old_mean, old_std.square()), (seen_mean, seen_variance), share)
        # Equal targets have no spread, and their rounding errors are not worth magnifying.
        std = torch.maximum(variance.sqrt(), 1e-3 * mean.abs()).clamp(min=1e-12)
        scale, shift = (old_std / std).float(), ((old_mean - mean) / std).float()
        self.layer.weight.mul_(scale)
        self.layer.bias.mul_(scale).add_(shift)
        self.mean.copy_(mean.float())
        self.std.copy_(std.float())
        self.started.fill_(1)

    def follow(self, batch: TensorDict, may_jump: bool) -> None:
        super().follow(batch, may_jump)
        both = valid_rows(torch.stack([batch["value_target"], batch["old_value"]], -1), batch)
        samples, means, variances = pooled_moments(both)
        if samples > 1 and self.layer.bias.requires_grad:
            (target, value), std = means, wide(self.std)
            gap, reach = target - value, REACH * variances[0].sqrt()
            if may_jump:
                reach = torch.minimum(reach, wide(self.reach) * std)
            # It has trained and the features are all 0, so it is only a constant.
            is_constant = (value.abs() > 1e-3 * gap.abs()) & ~self.layer.weight.any().to(gap.device)
            excess = torch.where(is_constant, gap, gap - gap.clamp(-reach, reach))
            self.layer.bias.add_((excess / std).float())


def is_unclipped(loss: object) -> bool:
    """Outside a clip, the gradient only pulls values back. An unknown loss may clip too."""
    return isinstance(loss, ValueLoss) and loss.clip is None


def _assume_unlimited_reach(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    if f"{prefix}started" in state:
        state.setdefault(f"{prefix}reach", torch.tensor(UNLIMITED))
