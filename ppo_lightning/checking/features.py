"""Observations and actions of any space as a few columns of numbers, for the statistics."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppo_lightning.spaces import Entry

OBSERVATION_COLUMNS, ACTION_COLUMNS = 128, 32
FEWEST_COLUMNS = 16


def encoded(entries: Sequence[Entry], values: Mapping[str, Tensor], columns: int) -> Tensor:
    """``[B, T, about columns]``. Choices are one-hot, and an entry that is too wide is hashed."""
    width = max(columns // len(entries), FEWEST_COLUMNS)
    parts = []
    for entry in entries:
        flat = values[entry.name].reshape(*values[entry.name].shape[:2], -1)
        parts.append(_one_hot(entry, flat, width) if entry.categorical else _hashed(flat, width))
    return torch.cat(parts, -1)


def _one_hot(entry: Entry, values: Tensor, width: int) -> Tensor:
    choices = torch.tensor(entry.choices)
    starts = choices.cumsum(0) - choices - torch.tensor(entry.low.ravel().tolist()).long()
    width = min(width, int(choices.sum()))
    columns = (starts + values.long()) % width
    ones = torch.ones(columns.shape)
    return torch.zeros(*values.shape[:2], width).scatter_add_(-1, columns, ones)


def _hashed(values: Tensor, width: int) -> Tensor:
    """Each column is a random mixture of every ``width``-th number."""
    size = values.shape[-1]
    if size <= width:
        return values.float()
    weighted = values * _weights(size)
    if size % width:
        weighted = pad(weighted, (0, -size % width))
    return weighted.unflatten(-1, (-1, width)).sum(-2)


@lru_cache(maxsize=16)
def _weights(size: int) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


def standardized(values: Tensor) -> Tensor:
    """The columns of ``[N, columns]`` that vary, with mean 0 and deviation 1."""
    varying = values[:, values.amax(0) > values.amin(0)].double()
    centred = varying - varying.mean(0)
    return (centred / centred.square().mean(0).sqrt()).float()


def expanded(values: Tensor, waves: int) -> Tensor:
    """The columns, their sizes, and random Fourier features (Rahimi and Recht, 2007).

    With these, linear statistics see dependence that is not linear.
    """
    plain = standardized(values).clamp(-10, 10)
    if not plain.numel():
        return plain
    generator, columns = torch.Generator().manual_seed(0), plain.shape[1]
    frequencies = torch.randn(columns, waves, generator=generator) / math.sqrt(columns)
    frequencies *= torch.linspace(0.5, 2, waves)
    phases = 2 * math.pi * torch.rand(waves, generator=generator)
    return standardized(torch.cat([plain, plain.abs(), (plain @ frequencies + phases).cos()], 1))
