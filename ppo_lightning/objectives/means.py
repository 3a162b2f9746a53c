"""The ways to average a loss over a minibatch whose rows are responses.

==============  ===================================================================
``tokens``      over all valid steps, so a long response weighs more
``responses``   over each row's valid steps, and then over the rows that have any
``constant``    the sum over valid steps, divided by rows times the length limit
==============  ===================================================================
"""

from typing import Literal, get_args

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.batch import valid_mean, valid_steps
from ppo_lightning.errors import SettingError

Mean = Literal["tokens", "responses", "constant"]
MEANS: tuple[Mean, ...] = get_args(Mean)


def average(values: Tensor, batch: TensorDict, over: Mean) -> Tensor:
    """One number from one for each step; 0 if no step is valid. A scalar passes through."""
    if over == "tokens" or values.ndim == 0:
        return valid_mean(values, batch.get("valid", None))
    require_responses(f"average_over={over}", batch)
    valid = valid_steps(batch)
    values = torch.where(valid, values.float(), 0)
    if over == "constant":
        return values.mean()
    return valid_mean(values.sum(-1) / valid.sum(-1).clamp(min=1), valid.any(-1))


def divisors(valid: Tensor) -> Tensor:
    """What each of ``MEANS`` divides by. They add up over the pieces of a minibatch."""
    return torch.stack([valid.sum(), valid.any(-1).sum(), torch.ones_like(valid).sum()])


def require_mean(over: str) -> None:
    if over not in MEANS:
        raise SettingError(f"average_over={over!r} is not one of {', '.join(MEANS)}")


def require_responses(name: str, batch: TensorDict) -> None:
    if batch.ndim < 2:
        raise SettingError(
            f"{name} needs minibatches of whole responses, and this agent's are single steps; "
            "use it with a LanguageAgent"
        )
