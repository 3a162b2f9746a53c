"""Heads for ``Box`` actions: Gaussians and the Beta distribution."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ppo_lightning.agents.heads import Head
from ppo_lightning.errors import SettingError
from ppo_lightning.runtime import private
from ppo_lightning.spaces import Entry

# Wider bounds than this stand for "unbounded", as the largest float often does.
WIDEST = 1e6
# A squashed or a Beta sample never reaches its bounds, as a recorded action may.
INSIDE = 0.999
LOG_SQRT_TAU = math.log(math.tau) / 2
#: Each rollout's noise goes into the same tensors, or its graph would be traced again.
_PLANS: WeakKeyDictionary["Gaussian", tuple[Tensor, Tensor]] = WeakKeyDictionary()


class Continuous(Head):
    """A ``Box``. Samples from -1 to 1 span the bounds where there are any and ``rescale`` is on."""

    low: Tensor
    high: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, entry: Entry, rescale: bool, needs_bounds: bool) -> None:
        super().__init__(entry)
        low, high = (bound.ravel().astype(np.float64) for bound in (entry.low, entry.high))
        bounded = (low > -WIDEST) & (high < WIDEST)
        if needs_bounds and not bounded.all():
            raise SettingError(
                f"the {type(self).__name__} head needs finite bounds, and '{entry.name}' has none; "
                "use continuous_head=gaussian"
            )
        span = np.where(bounded & rescale, [low, high], [[-1], [1]])
        self.register_constant("center", span.mean(0).astype(np.float32))
        self.register_constant("scale", ((span[1] - span[0]) / 2).astype(np.float32))
        self.register_constant("low", _float32_within(low, 1))
        self.register_constant("high", _float32_within(high, -1))
        self.whole = entry.dtype.kind != "f"
        self.input_size = self.size
        self.distribution_size = 2 * self.size

    def to_environment(self, action: Tensor) -> Tensor:
        bounded = (action * self.scale + self.center).clamp(self.low, self.high)
        return bounded.round().long() if self.whole else bounded

    def from_environment(self, action: Tensor) -> Tensor:
        return torch.where(self.scale > 0, (action - self.center) / self.scale, 0)


class Gaussian(Continuous):
    """A mean from the network and a learned deviation that ignores the state. Clipped to bounds."""

    squashed = False
    planned: tuple[Tensor, Tensor] | None = None

    def __init__(self, entry: Entry, initial_log_std: float = 0.0, rescale: bool = True) -> None:
        super().__init__(entry, rescale or self.squashed, needs_bounds=self.squashed)
        self.initial_log_std = float(initial_log_std)
        self.log_std = nn.Parameter(torch.full([self.size], self.initial_log_std))

    def reset_deviation(self) -> None:
        nn.init.constant_(self.log_std, self.initial_log_std)

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return torch.cat([outputs, self.log_std.expand_as(outputs)], -1)

    def rollout_noise(self, num_envs: int, steps: int, generator: torch.Generator) -> Tensor:
        """``[steps, num_envs, size]``, each standard normal. Override it to relate the steps."""
        return torch.randn(steps, num_envs, self.size, generator=generator, device=generator.device)

    def before_rollout(self, num_envs: int, steps: int, generator: torch.Generator | None) -> None:
        if type(self).rollout_noise is not Gaussian.rollout_noise and generator is not None:
            noise, plan = self.rollout_noise(num_envs, steps, generator), _PLANS.get(self)
            if plan is None or (plan[0].shape, plan[0].device) != (noise.shape, noise.device):
                # The step is a tensor, so that a traced rollout can count it.
                plan = _PLANS[self] = noise.new_empty(noise.shape), noise.new_empty(1).long()
            plan[0].copy_(noise)
            plan[1].zero_()
            self.planned = plan

    def after_rollout(self) -> None:
        if self.planned is not None:
            self.planned = None

    def unit_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        if self.planned is None:
            return torch.randn(tuple(shape), generator=generator, device=generator.device)
        plan, step = self.planned
        unit = plan.index_select(0, step)[0]
        step += 1
        return unit

    def noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """What is added to the means of many steps, where the deviation ignores the state."""
        return self.unit_noise(shape, generator) * self.log_std.detach().exp()

    def sample(self, distribution: Tensor, generator: torch.Generator | None) -> Tensor:
        mean, log_std = distribution.chunk(2, -1)
        if generator is None:
            return mean
        return mean + self.unit_noise(mean.shape, generator) * log_std.detach().exp()

    def log_prob(self, distribution: Tensor, action: Tensor) -> Tensor:
        mean, log_std = distribution.chunk(2, -1)
        return (-((action - mean) * (-log_std).exp()).square() / 2 - log_std - LOG_SQRT_TAU).sum(-1)

    def entropy(self, distribution: Tensor) -> Tensor:
        return (distribution[..., self.size :] + 0.5 + LOG_SQRT_TAU).sum(-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_mean, old_log_std), (mean, log_std) = old.chunk(2, -1), new.chunk(2, -1)
        shrink, shift = old_log_std - log_std, (old_mean - mean) * (-log_std).exp()
        return (((2 * shrink).exp() + shift.square() - 1) / 2 - shrink).sum(-1)


class ColouredGaussian(Gaussian):
    """Its noise drifts over a rollout, and so explores further (arXiv 2312.11091)."""

    #: The noise's power falls as frequency to this power. White noise has 0, and pink 1.
    exponent = 0.5

    def rollout_noise(self, num_envs: int, steps: int, generator: torch.Generator) -> Tensor:
        spectrum = torch.fft.fft(super().rollout_noise(num_envs, steps, generator), dim=0)
        cycles = torch.fft.fftfreq(steps, 1 / steps, device=spectrum.device).abs().clamp(min=1)
        power = cycles[:, None, None] ** -self.exponent
        coloured: Tensor = torch.fft.ifft(spectrum * (power / power.mean()).sqrt(), dim=0)
        return coloured.real


class SquashedGaussian(Gaussian):
    """A Gaussian through tanh. The batch keeps the sample from before tanh."""

    squashed = True
    nodes: Tensor
    weights: Tensor

    def __init__(self, entry: Entry, initial_log_std: float = 0.0) -> None:
        super().__init__(entry, initial_log_std)
        nodes, weights = np.polynomial.hermite_e.hermegauss(24)
        self.register_constant("nodes", nodes.astype(np.float32))
        self.register_constant("weights", (weights / weights.sum()).astype(np.float32))

    def to_environment(self, action: Tensor) -> Tensor:
        return super().to_environment(action.tanh())

    def from_environment(self, action: Tensor) -> Tensor:
        return super().from_environment(action).clamp(-INSIDE, INSIDE).atanh()

    def log_prob(self, distribution: Tensor, action: Tensor) -> Tensor:
        return super().log_prob(distribution, action) - _log_tanh_slope(action).sum(-1)

    def entropy(self, distribution: Tensor) -> Tensor:
        # The squashing term has no closed form; Gauss-Hermite quadrature gives it without noise.
        mean, log_std = distribution[..., None].chunk(2, -2)
        slopes = _log_tanh_slope(mean + log_std.exp() * self.nodes)
        return super().entropy(distribution) + (slopes * self.weights).sum((-1, -2))


class Beta(Continuous):
    """A Beta distribution with one mode, stretched over the bounds. Samples lie in 0 to 1."""

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry, rescale=True, needs_bounds=True)
        self.input_size = 2 * self.size

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return 1 + softplus(outputs)

    def sample(self, distribution: Tensor, generator: torch.Generator | None) -> Tensor:
        gammas = distribution  # whose quotient below is the mean
        if generator is not None:
            gammas = private.standard_gamma(distribution, generator)
        first, second = gammas.chunk(2, -1)
        return (first / (first + second)).clamp(1e-6, 1 - 1e-6)

    def to_environment(self, action: Tensor) -> Tensor:
        return super().to_environment(2 * action - 1)

    def from_environment(self, action: Tensor) -> Tensor:
        return (super().from_environment(action).clamp(-INSIDE, INSIDE) + 1) / 2

    def log_prob(self, distribution: Tensor, action: Tensor) -> Tensor:
        a, b = distribution.chunk(2, -1)
        return ((a - 1) * action.log() + (b - 1) * (-action).log1p() - _log_beta(a, b)).sum(-1)

    def entropy(self, distribution: Tensor) -> Tensor:
        return self._cross_entropy(distribution, distribution)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return self._cross_entropy(old, new) - self._cross_entropy(old, old)

    def _cross_entropy(self, sampled: Tensor, scored: Tensor) -> Tensor:
        (p, q), (a, b) = sampled.chunk(2, -1), scored.chunk(2, -1)
        total = (p + q).digamma()
        expected = (a - 1) * (p.digamma() - total) + (b - 1) * (q.digamma() - total)
        return (_log_beta(a, b) - expected).sum(-1)


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _log_tanh_slope(x: Tensor) -> Tensor:
    return 2 * (math.log(2) - x - softplus(-2 * x))


def _float32_within(bound: np.ndarray, inward: int) -> np.ndarray:
    """A bound in float32, rounded inward so that a clipped action still lies in a float64 box."""
    largest = np.finfo(np.float32).max
    rounded = bound.clip(-largest, largest).astype(np.float32)
    outside = (rounded - bound) * inward < 0
    return np.where(outside, np.nextafter(rounded, np.float32(inward * largest)), rounded)
