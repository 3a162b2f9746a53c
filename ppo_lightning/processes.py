"""Sharing values between DDP processes. With one process, each function does nothing."""

import os
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ppo_lightning import neighbours

T = TypeVar("T")

# Each neighbour writes to every other, which pays only while they are few.
MOST_NEIGHBOURS = 8
_neighbours: neighbours.Neighbours | None = None


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every process's value, in rank order. All processes must call it."""
    if count() == 1:
        return [value]
    return (_neighbours and _neighbours.gather(value)) or neighbours.from_all(value)


def average_(tensor: Tensor) -> Tensor:
    """Replace a tensor, in place, by its mean over processes."""
    if count() == 1:
        return tensor
    plain = tensor.is_cpu and tensor.dtype == torch.float32
    if _neighbours and plain and tensor.nbytes < _neighbours.longest:
        own = tensor.detach().numpy()
        # Added in rank order, so that every process rounds alike.
        first, *rest = (np.frombuffer(sent, np.float32) for sent in gather(own.tobytes()))
        np.divide(sum(rest, first).reshape(own.shape), count(), out=own)
        return tensor
    dist.all_reduce(tensor)
    return tensor.div_(count())


def average_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Each metric's mean over the processes that report it."""
    if count() == 1:
        return metrics
    reported: dict[str, list[float]] = {}
    for own in gather(metrics):
        for key, value in own.items():
            reported.setdefault(key, []).append(value)
    return {key: sum(values) / len(values) for key, values in reported.items()}


def connect(timeout: timedelta) -> None:
    """Make sharing quick for CPU processes on Linux. All processes must call it, or none."""
    global _neighbours
    disconnect()
    if count() > 1 and sys.platform == "linux" and dist.get_backend() == "gloo":
        _calm_gloo()
        if count() <= MOST_NEIGHBOURS:
            _neighbours = neighbours.meet(timeout.total_seconds())


def disconnect() -> None:
    global _neighbours
    if _neighbours:
        _neighbours.close()
    _neighbours = None


def _calm_gloo() -> None:
    """Stop gloo's threads from taking a core off each other.

    Its socket thread spins while another holds a connection's lock. If it has pushed that thread
    off the core, it spins for a whole time slice, and a 0.3 ms exchange takes several.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended, or a sandbox forbids this
            if b"gloo" in name.read_bytes():
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
