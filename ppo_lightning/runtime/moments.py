"""Means and variances over all processes, for a rollout or for a whole run."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ppo_lightning.runtime import processes


class Moments(NamedTuple):
    samples: int
    mean: Tensor
    variance: Tensor

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of samples together."""
        total = self.samples + other.samples
        if not (self.samples and other.samples):
            return other if other.samples else self
        share, gap = other.samples / total, other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        return Moments(total, self.mean + share * gap, within + share * (1 - share) * gap.square())


def pooled_moments(samples: Tensor) -> Moments:
    """Moments along the first dimension, over all processes, in float64 on the CPU."""
    samples = samples.detach().cpu().double()
    mean = samples.mean(0)
    # An array pickles several times faster than a tensor.
    own = torch.stack([mean, (samples - mean).square().mean(0)]).numpy()
    shares = processes.gather((len(samples), own))
    return reduce(Moments.merge, (Moments(n, *torch.from_numpy(both)) for n, both in shares))


class RunningMoments(nn.Module):
    """The mean and variance of everything that any process has passed to ``update``."""

    samples: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.register_buffer("samples", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(tuple(shape)))
        self.register_buffer("variance", torch.ones(tuple(shape)))

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def update(self, samples: Tensor) -> None:
        seen = Moments(int(self.samples), self.mean.cpu().double(), self.variance.cpu().double())
        merged = seen.merge(pooled_moments(samples))
        self.samples.fill_(merged.samples)
        self.mean.copy_(merged.mean)
        self.variance.copy_(merged.variance)
