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
        return Moments(total, *mixed(self[1:], other[1:], other.samples / total))


def pooled_moments(samples: Tensor) -> Moments:
    """Moments along the first dimension, over all processes, in float64."""
    samples = wide(samples.detach())
    mean = samples.mean(0)
    variance = (samples - mean).square().mean(0)
    if processes.count() == 1:
        return Moments(len(samples), mean, variance)
    # An array pickles several times faster than a tensor.
    shares = processes.gather((len(samples), torch.stack([mean, variance]).numpy(force=True)))
    pooled = (Moments(count, *mean.new_tensor(both)) for count, both in shares)
    return reduce(Moments.merge, pooled)


def wide(values: Tensor) -> Tensor:
    """On their own device if it surely has float64, so that nothing waits for it."""
    return (values if values.is_cuda else values.cpu()).double()


def mixed(first: Sequence[Tensor], second: Sequence[Tensor], share: Any) -> tuple[Tensor, Tensor]:
    """From two means and variances, where the second has that share of the samples."""
    (mean, variance), gap = first, second[0] - first[0]
    within = (1 - share) * variance + share * second[1]
    return mean + share * gap, within + share * (1 - share) * gap.square()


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
        new = pooled_moments(samples)
        if not new.samples:
            return
        seen, mean, variance, unit = map(wide, (self.samples, self.mean, self.variance, self.unit))
        share = torch.full_like(seen, new.samples) / (seen + new.samples)
        mean, variance = mixed((mean, variance * unit.square()), new[1:], share)
        if self.any_scale:
            unit = _units(variance.sqrt())
            self.unit.copy_(unit.float())
        self.samples.add_(new.samples)
        self.mean.copy_(mean.float())
        self.variance.copy_((variance / unit.square()).float())


def _units(std: Tensor) -> Tensor:
    # Beside numbers of ordinary size, a simulator's rounding errors are not worth magnifying.
    floor = torch.where(std.max() >= TINY, 1e-12, 1e-36)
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
