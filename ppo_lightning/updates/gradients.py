"""Holding an optimiser's gradients, averaging them over processes, and clipping them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ppo_lightning.runtime import processes, shards


class Gradients:
    """Each ``.grad`` is a view of one vector for its type, so most steps are one call each."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        by_type: dict[torch.dtype, list[nn.Parameter]] = {}
        for parameter in parameters:
            by_type.setdefault(parameter.dtype, []).append(parameter)
        self.vectors: list[Tensor] = []
        self.of: dict[nn.Parameter, Tensor] = {}
        for alike in by_type.values():
            self.vectors.append(alike[0].new_zeros(sum(each.numel() for each in alike)))
            self.of |= zip(alike, views_of(self.vectors[-1], alike), strict=True)
        self.vectors = self.vectors or [torch.zeros(0, device=device)]
        #: All the numbers that this process holds.
        self.held = self.vectors

    def attach(self) -> None:
        """Another learner, or the user's ``zero_grad``, may have replaced a ``.grad``."""
        for parameter, gradient in self.of.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def zero_(self) -> None:
        for each in self.held:
            each.zero_()

    def average_(self) -> None:
        for vector in self.vectors:
            processes.average_(vector)

    def clip_(self, max_norm: float | None, scale: float = 1.0) -> Tensor:
        """Shrink a gradient that is ``scale`` times too large, and return its true norm."""
        norm = self.norm(scale)
        if max_norm is not None:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1)
            for each in self.held:
                each *= factor
        # GradScaler overflows on purpose now and then, and skips that step.
        return norm if scale == 1 else norm.nan_to_num(0, 0)

    def norm(self, scale: float) -> Tensor:
        return _norm(self.vectors, scale)


class ShardedGradients(Gradients):
    """FSDP2 averages a sharded weight's gradient in the backward pass, and keeps its own rows."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        super().__init__([each for each in parameters if not shards.is_sharded(each)], device)
        sharded = {each: torch.zeros_like(each) for each in filter(shards.is_sharded, parameters)}
        self.of |= sharded
        self.rows = list(map(shards.own_rows, sharded.values()))
        self.held = [*self.vectors, *self.rows]

    def norm(self, scale: float) -> Tensor:
        of_rows = processes.average_(_norm(self.rows, scale).square()) * processes.count()
        return (super().norm(scale).square() + of_rows).sqrt()


def gradients_of(parameters: Sequence[nn.Parameter], device: torch.device) -> Gradients:
    kind = ShardedGradients if any(map(shards.is_sharded, parameters)) else Gradients
    return kind(parameters, device)


def views_of(vector: Tensor, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    """One for each parameter, laid out in memory as it is, such as with channels last."""
    chunks = vector.split([parameter.numel() for parameter in parameters])
    strides = (torch.empty_like(parameter, device="meta").stride() for parameter in parameters)
    shaped = zip(chunks, parameters, strides, strict=True)
    return [chunk.as_strided(parameter.shape, stride) for chunk, parameter, stride in shaped]


def in_memory_order(values: Tensor, parameter: nn.Parameter) -> Tensor:
    """Flat, as its view from ``views_of`` would lie in the vector."""
    if not parameter.is_contiguous():
        strides = torch.empty_like(parameter, device="meta").stride()
        values = values.permute(sorted(range(values.ndim), key=lambda axis: -strides[axis]))
    return values.flatten()


def _norm(tensors: Sequence[Tensor], scale: float) -> Tensor:
    norms = [(each if scale == 1 else each / scale).norm().float() for each in tensors]
    return norms[0] if len(norms) == 1 else torch.stack(norms).norm()
