"""Refusing settings that cannot fit in this machine's memory."""

import psutil

from ppo_lightning.errors import SettingError


def require_memory(needed: float, what: str, remedy: str) -> None:
    total = psutil.virtual_memory().total
    if needed > total:
        raise SettingError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{total / 1e9:,.1f} GB; {remedy}"
        )
