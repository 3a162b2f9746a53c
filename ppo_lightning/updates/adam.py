"""Clipping and Adam on one vector, as a few operators that a graph can hold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppo_lightning.updates.gradients import views_of

STATE = ("step", "exp_avg", "exp_avg_sq")


class Vectors(NamedTuple):
    """As a graph reads these from memory, the rates and the settings may change at no cost."""

    #: These have one number for each weight.
    weights: Tensor
    gradient: Tensor
    rates: Tensor
    mean: Tensor
    square: Tensor
    #: How many steps each parameter has taken, which is the same for all.
    steps: Tensor
    #: The logarithms of both betas, one less each beta, epsilon, and the largest norm.
    settings: Tensor


def descend(held: Vectors, gradient: Tensor) -> Tensor:
    """Clip, take Adam's step, and return the norm from before clipping."""
    mean_share, square_share, eps, max_norm = held.settings[2:]
    held.steps.add_(1)
    mean_correction, square_correction = -(held.steps[0] * held.settings[:2]).expm1()
    norm = gradient.norm()
    gradient = gradient * (max_norm / (norm + 1e-6)).clamp(max=1)
    held.gradient.copy_(gradient)
    held.mean.lerp_(gradient, mean_share)
    held.square.lerp_(gradient * gradient, square_share)
    scale = ((held.square / square_correction).sqrt() + eps) * mean_correction
    held.weights.addcdiv_(held.rates * held.mean, scale, value=-1)
    return norm


class FlatAdam:
    """Makes a ``torch.optim.Adam``'s state views of ``vectors``, so that it stays its own."""

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: Sequence[nn.Parameter],
        weights: Tensor,
        gradient: Tensor,
    ) -> None:
        self.optimizer, self.parameters = optimizer, parameters
        steps = weights.new_zeros(len(parameters), dtype=torch.float32)  # as fused Adam's
        rates, mean, square = (torch.zeros_like(weights) for _ in range(3))
        self.vectors = Vectors(weights, gradient, rates, mean, square, steps, weights.new_zeros(6))
        moments = (views_of(each, parameters) for each in (mean, square))
        for parameter, *views in zip(parameters, steps, *moments, strict=True):
            state = optimizer.state[parameter]
            for key, view in zip(STATE, views, strict=True):
                if key in state:
                    view.copy_(torch.as_tensor(state[key]))
                state[key] = view
        self._addresses = self._addresses_now()
        self._rate_views = views_of(self.vectors.rates, parameters)
        self._rates: list[tuple[float, ...]] = []
        self._settings: list[float] = []

    def holds_the_state(self) -> bool:
        """It does not after ``load_state_dict``, for one."""
        return self._addresses == self._addresses_now()

    def read_settings(self, max_grad_norm: float | None) -> None:
        """Take the optimiser's, as they are now."""
        self._read_rates()
        group = self.optimizer.param_groups[0]
        betas = [float(beta) for beta in group["betas"]]
        logs = [math.log(beta) if beta else -math.inf for beta in betas]
        max_norm = math.inf if max_grad_norm is None else max_grad_norm
        settings = [*logs, *(1 - beta for beta in betas), group["eps"], max_norm]
        if settings != self._settings:
            self._settings = settings
            self.vectors.settings.copy_(self.vectors.settings.new_tensor(settings))

    def _read_rates(self) -> None:
        groups = self.optimizer.param_groups
        rates = [(float(group["lr"]), *map(id, group["params"])) for group in groups]
        if rates != self._rates:
            self._rates = rates
            by_id = {each: rate for rate, *ids in rates for each in ids}
            for view, parameter in zip(self._rate_views, self.parameters, strict=True):
                view.fill_(by_id.get(id(parameter), 0.0))

    def _addresses_now(self) -> list[int | None]:
        states = [self.optimizer.state[parameter] for parameter in self.parameters]
        values = (state.get(key) for state in states for key in STATE)
        return [value.data_ptr() if isinstance(value, Tensor) else None for value in values]
