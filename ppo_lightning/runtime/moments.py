"""Means and variances over all processes, for a rollout or for a whole run."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppo_lightning.runtime import processes

#: Below this deviation, the floor under ``std`` outweighs it.
TINY = 1e-4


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
    variance = (samples - mean).square().mean(0)
    if processes.count() == 1:
        return Moments(len(samples), mean, variance)
    # An array pickles several times faster than a tensor.
    shares = processes.gather((len(samples), torch.stack([mean, variance]).numpy()))
    return reduce(Moments.merge, (Moments(n, *torch.from_numpy(both)) for n, both in shares))


class RunningMoments(nn.Module):
    """The mean and variance of everything that any process has passed to ``update``.

    With ``any_scale``, a variance that float32 would lose, or that the floor under ``std`` would
    hide, is kept in a ``unit`` of its own. A state dict holds the units only if any is not 1.
    """

    samples: Tensor
    mean: Tensor
    variance: Tensor
    unit: Tensor

    def __init__(self, shape: Sequence[int] = (), any_scale: bool = False) -> None:
        super().__init__()
        self.any_scale = any_scale
        self.register_buffer("samples", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(tuple(shape)))
        self.register_buffer("variance", torch.ones(tuple(shape)))
        self.register_buffer("unit", torch.ones(tuple(shape)))
        self.register_state_dict_post_hook(_leave_out_plain_units)
        self.register_load_state_dict_pre_hook(_assume_plain_units)

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt() * self.unit

    def update(self, samples: Tensor) -> None:
        mean, variance, unit = (x.cpu().double() for x in (self.mean, self.variance, self.unit))
        seen = Moments(int(self.samples), mean, variance * unit.square())
        merged = seen.merge(pooled_moments(samples))
        if self.any_scale:
            unit = _units(merged.variance.sqrt())
            self.unit.copy_(unit.float())
        self.samples.fill_(merged.samples)
        self.mean.copy_(merged.mean.float())
        self.variance.copy_((merged.variance / unit.square()).float())


def _units(std: Tensor) -> Tensor:
    # Beside numbers of ordinary size, a simulator's rounding errors are not worth magnifying.
    floor = 1e-12 if std.max() >= TINY else 1e-36
    unusual = ((std > floor) & (std < TINY)) | (std > 1e15)
    return torch.where(unusual, std.log2().floor().exp2(), 1)


def _leave_out_plain_units(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    if (state[f"{prefix}unit"] == 1).all():
        del state[f"{prefix}unit"]


def _assume_plain_units(
    module: RunningMoments, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    if f"{prefix}variance" in state:
        state.setdefault(f"{prefix}unit", torch.ones_like(module.unit))
