"""What this machine has: memory that settings must fit in, and cores."""

import os

import psutil

from ppo_lightning.errors import SettingError


def require_memory(needed: float, what: str, remedy: str) -> None:
    total = psutil.virtual_memory().total
    if needed > total:
        raise SettingError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{total / 1e9:,.1f} GB; {remedy}"
        )


def usable_cores() -> int:
    """A cluster job may use only some of its node's cores."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
