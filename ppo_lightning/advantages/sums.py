"""The equations that estimators, transforms and collectors share. Time is the last dimension."""

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad


def td_residual(batch: TensorDict, gamma: float) -> Tensor:
    """``reward + gamma * next_value - old_value``, where a terminated step has no next value."""
    future = torch.where(batch["terminated"], 0, batch["next_value"])
    return batch["reward"] + gamma * future - batch["old_value"]


def discounted_sum(
    terms: Tensor, discount: float | Tensor, done: Tensor, n: int | None = None
) -> Tensor:
    """``sum(discount**l * terms[t + l] for l in range(n))``, stopping at ``done`` and at the end.

    ``discount`` may hold a number for each step, which then weighs all that follows that step.
    Windows are joined in pairs, so it takes ``log2(T)`` tensor operations instead of ``T``.
    """
    length = terms.shape[-1]
    n = length if n is None else min(n, length)
    total, ended, carried, width = terms, done, discount, 1
    # Read n in binary: each digit doubles the window, and a 1 adds one more step to it.
    for digit in f"{n:b}"[1:]:
        total = total + torch.where(ended, 0, carried * _ahead(total, width))
        ended = ended | _ahead(ended, width)
        carried = carried * _discount_ahead(carried, width)
        width *= 2
        if digit == "1":
            total = terms + torch.where(done, 0, discount * _ahead(total, 1))
            ended = done | _ahead(ended, 1)
            carried = discount * _discount_ahead(carried, 1)
            width += 1
    return total


def sum_so_far(terms: Tensor, discount: float, done: Tensor) -> Tensor:
    """``discounted_sum`` with time reversed, stopping at an episode's start."""
    return discounted_sum(terms.flip(-1), discount, done.roll(1, -1).flip(-1)).flip(-1)


def _ahead(values: Tensor, steps: int) -> Tensor:
    return pad(values[..., steps:], (0, steps))


def _discount_ahead(discount: float | Tensor, steps: int) -> float | Tensor:
    if isinstance(discount, Tensor) and discount.ndim and discount.shape[-1] > 1:
        return _ahead(discount, steps)
    return discount  # the same at every step
